"""Aliases, and the fits that each has named."""

from fastapi import Request, Response

from emserve.store.aliases import alias_moves
from emserve.store.search import fit_names
from emserve_service.backend import CurrentCaller
from emserve_service.dashboard.pages import page_router, render

router = page_router()

PAGE = 50


@router.get("/aliases")
def list_aliases(caller: CurrentCaller, request: Request, after: str | None = None) -> Response:
    aliases = caller.project.aliases(after, PAGE + 1)
    return render(
        request,
        "aliases.html",
        aliases=aliases[:PAGE],
        names=fit_names(caller.project, {alias.fit_id for alias in aliases}),
        last=aliases[PAGE - 1].name if len(aliases) > PAGE else None,
    )


@router.get("/aliases/{alias}")
def show_alias(caller: CurrentCaller, request: Request, alias: str) -> Response:
    moves = alias_moves(caller.project, alias)
    names = fit_names(caller.project, {move.moved_to for move in moves})
    return render(request, "alias.html", alias=moves[0], moves=moves, names=names)
