"""One thin LightningModule per objective, on a base that does the rest."""
