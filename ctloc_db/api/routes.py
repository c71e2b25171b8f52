"""`client.routes`: the worker's routes and their deliveries."""

from ctloc_db.api.methods import Methods
from ctloc_db.arguments import PathLike, coerce_path
from ctloc_db.results import Delivery, DeliveryState, PlannedDelivery


class RouteMethods(Methods):
    def test(self, file: PathLike) -> list[PlannedDelivery]:
        """Checks a routes file, and lists what it would deliver if the stored volumes arrived now."""
        from ctloc_db.workflows.routing.inspect import plan_deliveries
        from ctloc_db.workflows.routing.routes_file import read_routes

        routes = read_routes(self._context, coerce_path(file, "The routes file"))
        return list(plan_deliveries(self._context, routes.values()))

    def log(
        self, route: str | None = None, state: DeliveryState | None = None, limit: int | None = None
    ) -> list[Delivery]:
        """Lists deliveries, the newest first."""
        from ctloc_db.workflows.routing.inspect import list_deliveries

        return list_deliveries(self._context, route, state, limit)
