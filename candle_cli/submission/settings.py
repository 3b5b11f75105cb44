"""The flags of `package-submission`. A value of None is taken from the results' record."""

from candle_cli.runtime.settings import Settings, flag


class PackageOptions(Settings):
    extra_data: bool | None = flag(
        None,
        "Whether extra data was used. By default, as recorded.",
        name="--extra-data/--no-extra-data",
    )
    description: str = flag("", "The readme's last line.", metavar="TEXT")
    runtime: float | None = flag(
        None, "Time per image. By default, as measured.", metavar="SECONDS", gt=0
    )
    on_cpu: bool | None = flag(
        None, "What made the results. By default, as recorded.", name="--cpu/--gpu"
    )
    overwrite: bool = flag(False, "Replace a zip that candle did not write.")
