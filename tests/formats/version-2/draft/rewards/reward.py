from torch import nn


class Net(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)

    def forward(self, x, u, condition):
        return super().forward(x)


def red(x):
    return x[:, 0].mean((1, 2))
