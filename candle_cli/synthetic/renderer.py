from candle_cli.synthetic.render.renderer import Renderer  # noqa: F401  FORWARD
