"""How steady each encoder's features are under coloured light: Figures 1 and 2."""
