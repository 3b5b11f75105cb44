"""`candle analyze`, which compares encoders under coloured light, and `candle info`."""
