from candle_cli.training.recipe_io import RecipeLike, bundled_recipes, read_recipe  # noqa: F401  FORWARD
from candle_cli.training.recipe_io import recipe_label as describe  # noqa: F401  FORWARD
