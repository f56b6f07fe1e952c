"""Write the files of a checkpoint directory other than its weights."""
