from . import diffusion as diffusion
from . import networks as networks
from . import steering as steering
from .diffusion.denoiser import Denoiser as Denoiser
from .diffusion.denoiser import NetworkDenoiser as NetworkDenoiser
from .diffusion.mixture import GaussianMixture as GaussianMixture
from .diffusion.sampling import sample as sample
from .errors import UserError as UserError
