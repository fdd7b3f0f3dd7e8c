"""What a supervisor does only for a job from `gpu sbatch`."""
