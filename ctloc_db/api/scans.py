"""The methods that need an atlas but no database, which the client and `Locator` share."""

from collections.abc import Iterator
from typing import Any

from ctloc_db.anatomy.ranges import RangeLike
from ctloc_db.api.methods import Methods
from ctloc_db.arguments import PathLike
from ctloc_db.catalog.references import Spacing, VolumeRefs
from ctloc_db.errors import UsageError
from ctloc_db.imaging.concurrent_scans import map_scans_concurrently
from ctloc_db.imaging.read import get_example_path
from ctloc_db.options import FetchRequest
from ctloc_db.parameters import expand_method_options
from ctloc_db.results import Fetched, Location, OrganInfo
from ctloc_db.workflows.locate.crop import crop_images
from ctloc_db.workflows.locate.list_organs import list_organs
from ctloc_db.workflows.locate.locate import list_scans_to_locate, locate_scan


class ScanMethods(Methods):
    def locate(
        self,
        *scans: VolumeRefs,
        spacing_mm: Spacing = None,
        model: str | None = None,
        each_slice: bool = False,
        neighbours: bool = False,
        plot: PathLike | None = None,
        example: bool = False,
    ) -> list[Location]:
        """Returns a `Location` for each volume and for each group of skipped files, in input order.

        A scan may also be a nibabel or SimpleITK image, an `(array, affine)` pair, or an array in HU with its
        `spacing_mm`. A stored volume is located again from its pixels; without `model` and `each_slice`, a
        corrected or accepted one gives its stored answer.

        `each_slice` locates each slice
        independently of the others. `neighbours` lists the atlas slices that voted for each position. `plot`
        is a file for a plot of the result.
        """
        options: dict[str, Any] = {"spacing_mm": spacing_mm, "model": model, "each_slice": each_slice}
        return list(self.iter_locate(*scans, **options, neighbours=neighbours, plot=plot, example=example))

    def iter_locate(
        self,
        *scans: VolumeRefs,
        spacing_mm: Spacing = None,
        model: str | None = None,
        each_slice: bool = False,
        neighbours: bool = False,
        plot: PathLike | None = None,
        example: bool = False,
    ) -> Iterator[Location]:
        """Like `locate`, but returns an iterator, which needs less memory."""
        if not scans and not example:
            raise UsageError("Name a scan to locate, or pass `example=True`.")
        resolved_model = self._context.get_model(model)
        references = [*scans, get_example_path()] if example else scans
        resolved_scans = list_scans_to_locate(self._context, references, spacing_mm)

        def locate_one(scan: Any) -> tuple[Any, Location]:
            if getattr(scan, "correction", None) and model is None and not each_slice:
                from ctloc_db.workflows.locate.stored_location import locate_reviewed_volume

                return scan, locate_reviewed_volume(self._context, scan, neighbours)
            return scan, locate_scan(self._context, scan, resolved_model, each_slice, neighbours)

        scan_locations = self._context.track_progress(
            "Locating",
            map_scans_concurrently(locate_one, resolved_scans),
        )
        if plot is None:
            return (location for _, location in scan_locations)
        from ctloc_db.workflows.locate.plot import plot_locations

        return plot_locations(scan_locations, plot)

    def organs(self, *, model: str | None = None) -> list[OrganInfo]:
        """Lists the organs that `model` finds, each with its labelled people and its measured error."""
        return list_organs(self._context, model)

    def crop(
        self,
        image: Any,
        *others: Any,
        range: RangeLike,
        margin_mm: float | None = None,
        spacing_mm: Spacing = None,
        model: str | None = None,
    ) -> Any:
        """Crops an in-memory image to the slices that `fetch` would select, and returns the same type.

        With `others`, such as masks on the same grid, it returns a tuple of all the cropped images. Axes,
        directions, data types and values are unchanged. Raises `RefusalError` if `image` cannot be located or
        does not cover `range`.
        """
        cropped = crop_images(self._context, (image, *others), range, margin_mm, spacing_mm, model)
        return cropped if others else cropped[0]

    @expand_method_options(FetchRequest)
    def fetch(self, request: FetchRequest) -> list[Fetched]:
        """Writes the slices in a `range`, `at` a level or `like` another scan, or `all`, to `out`.

        For a list of volumes, each gets a subdirectory of `out`, and `manifest.csv` lists them with `find`'s
        columns. `format` is "dicom" or "nifti", `follow` is "bone" or "organs", and `layout` is "nnunet".
        """
        return list(self.iter_fetch(**vars(request)))

    @expand_method_options(FetchRequest)
    def iter_fetch(self, request: FetchRequest) -> Iterator[Fetched]:
        """Like `fetch`, but returns an iterator."""
        from ctloc_db.workflows.fetch.fetch import fetch_volumes

        return fetch_volumes(self._context, request)
