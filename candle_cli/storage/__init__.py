"""What candle keeps on disk: files, output folders, their records, and old formats."""
