"""Writing and checking the zip that is uploaded to the leaderboard."""
