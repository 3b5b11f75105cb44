from candle_cli.training.recipe_io import build_recipe, load_recipe  # noqa: F401  FORWARD
