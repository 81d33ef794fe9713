"""`emserve comparison`: the likelihood-ratio test of two nested fits."""

from typing import Annotated

import typer

from emserve.cli.client_arguments import Url


def comparison(
    fit: Annotated[str, typer.Argument(metavar="FIT", help="A fit's id, or an alias.")],
    against: Annotated[str, typer.Option(metavar="FIT", help="A fit with more restrictions, or with fewer.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print the test as JSON.")] = False,
    url: Url = None,
) -> None:
    """Test the restrictions by which two nested fits differ."""
    from emserve.cli.client_io import exit_on_error, print_json
    from emserve.client.client import Client

    with exit_on_error(), Client(url) as client:
        found = client.get_fit(fit).comparison(against)
        if as_json:
            print_json(found)
            return
        test = (
            f"Likelihood ratio {found['statistic']:.2f} on {found['degrees_of_freedom']} degrees of freedom"
        )
        typer.echo(
            f"{test}. {found['reason']}" if found["reason"] else f"{test}, p = {found['p_value']:.3g}."
        )
