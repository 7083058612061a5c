"""`tinsmith finetune`."""

import argparse

from tinsmith.cli.run_options import add_run_options, given_options, with_defaults
from tinsmith.data.sources import read_source
from tinsmith.training.run_folder import claim_run_folder, locate_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_options(parser)


def run(arguments: argparse.Namespace) -> int:
    settings = with_defaults(given_options(arguments))
    if not settings.from_scratch:
        locate_model(settings.model)
    source = read_source(settings.data, settings.data_options)
    with claim_run_folder(settings.out, settings.data.stem) as folder:
        from tinsmith.integrations.causal_lm import quieten
        from tinsmith.training.language import load_language_task
        from tinsmith.training.run import explain_out_of_memory, run_training

        quieten()
        with explain_out_of_memory():
            outcome = run_training(load_language_task(settings, source), settings, folder)
    print(outcome)
    return outcome.exit_status
