"""The program that `ranks.other_ranks` runs for each rank but the first."""

from audiotrain.utils.garbage_collection import importing_libraries

if __name__ == "__main__":
    with importing_libraries():
        from audiotrain.training.ranks import run_rank

    run_rank()
