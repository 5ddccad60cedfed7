"""FastDeploy's plug-in `qgemm`. docs/fastdeploy.md is its manual.

`settings` and `recipe` read the flag, and `patches` connects it to FastDeploy. `config` then gives
each layer its method, `linear` or `moe`. `loader` works in two steps. First each method finds its
rank's share in the `folder`, as a `matrix` that is not read yet, and all that can be refused is.
Then the shares are read and packed (`packing`). `dry_run` takes the first step alone, with no GPU.
`recording` writes the layers' inputs, for calibration.
"""


def register() -> None:
    """The entry point, which FastDeploy calls if `FD_PLUGINS` names `qgemm`."""
    # FastDeploy only logs an error in importing a plug-in, so all that can fail comes here.
    from .patches import patch_configuration

    patch_configuration()
