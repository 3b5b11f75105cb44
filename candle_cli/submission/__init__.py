"""The zip that the leaderboard takes."""
