"""The posterior valence of each image for a participant, and training of the valence regression."""
