"""What a worker or a platform is given in order to work for one fleet.

It may import `store`, `broker` and `base`.
"""
