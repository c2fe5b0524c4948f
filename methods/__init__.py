"""The relatives of SimCLR, MoCo and BYOL. `--method NAME` takes NAME.py, so to try an idea, copy the nearest."""
