"""What a worker or a platform is given in order to work for one fleet."""
