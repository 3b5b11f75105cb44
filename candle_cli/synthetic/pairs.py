from candle_cli.synthetic.synth import (
    LIGHTS,  # noqa: F401  FORWARD
    light_capture,  # noqa: F401  FORWARD
    synthesise,  # noqa: F401  FORWARD
)
