"""Principal components: fitted by scikit-learn, applied and stored as two plain arrays."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ctloc_db.errors import CtlocError


@dataclass(frozen=True)
class Projection:
    mean: NDArray[np.float32]  # (features,)
    components: NDArray[np.float32]  # (components, features), by descending variance

    @classmethod
    def fit(cls, features: NDArray[np.float32], component_count: int) -> Projection:
        """Fits at most `component_count` components; fewer if `features` has too few rows or columns."""
        from sklearn.decomposition import PCA

        features = features[np.isfinite(features[:, 0])]
        if len(features) < 3 or not np.ptp(features, axis=0).any():
            raise CtlocError(
                "Fitting needs at least three different annotated slices; add scans with `ctloc add`."
            )
        pca = PCA(min(component_count, len(features) - 1, features.shape[1]), svd_solver="covariance_eigh")
        pca.fit(features.astype(np.float64))
        return cls(pca.mean_.astype(np.float32), pca.components_.astype(np.float32))

    def project(self, features: NDArray[np.float32]) -> NDArray[np.float32]:
        return self.subtract_mean(features) @ self.components.T

    def subtract_mean(self, features: NDArray[np.float32]) -> NDArray[np.float32]:
        """Also drops the trailing columns, which are not searched."""
        return features[:, : len(self.mean)] - self.mean
