"""Multi-turn training: environments, episodes, curriculum, replay and WebRL's trainer."""
