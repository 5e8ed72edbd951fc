from functools import partial

import numpy as np
import torch
from scipy import ndimage
from skimage import metrics as sk

from catalogue import Row, exact_mean, seeded


def pictures(*shape):
    y, noise = (torch.rand(9, *shape, generator=seeded(seed)) for seed in (31, 32))
    return 0.7 * y + 0.3 * noise, y


def photos():
    return pictures(3, 13, 17)


def bytes_():
    return tuple((255 * side).to(torch.uint8) for side in photos())


def psnr(y_pred, y, data_range=1):
    """The 1e-10 that keeps equal images finite is ignite's, and not scikit-image's."""
    errors = np.array([sk.mean_squared_error(a, b) for a, b in zip(y_pred, y, strict=True)])
    return exact_mean(10 * np.log10(data_range**2 / (errors + 1e-10)))


def ssim(y_pred, y, data_range=1, **options):
    """scikit-image crops half a window off each border, so it gets images that are mirrored that far."""
    options = {"gaussian_weights": True, "win_size": 11, "use_sample_covariance": False} | options
    margins = [(0, 0)] * 2 + [(options["win_size"] // 2,) * 2] * (y.ndim - 2)
    pairs = zip(np.pad(y_pred, margins, "reflect"), np.pad(y, margins, "reflect"), strict=True)
    return exact_mean(
        [sk.structural_similarity(a, b, data_range=data_range, channel_axis=0, **options) for a, b in pairs]
    )


def ssim_of_uneven_window(x, y, kernel_size, sigma):
    radius, axes = [size // 2 for size in kernel_size], range(2, y.ndim)
    mean = partial(ndimage.gaussian_filter, sigma=sigma, radius=radius, axes=axes, mode="mirror")
    luminance = (2 * mean(x) * mean(y) + 0.01**2) / (mean(x) ** 2 + mean(y) ** 2 + 0.01**2)
    covariance = mean(x * y) - mean(x) * mean(y)
    variances = mean(x * x) - mean(x) ** 2 + mean(y * y) - mean(y) ** 2
    return np.mean(luminance * (2 * covariance + 0.03**2) / (variances + 0.03**2))


def ssim_with(options, reference, data=photos, like_ignite=True, data_range=1, **arguments):
    return Row(
        "SSIM", options, lambda m: m.SSIM(data_range, **arguments), data, reference, like_ignite, False
    )


volumes = partial(pictures, 2, 7, 9, 11)
uniform = partial(ssim, gaussian_weights=False)
UNEVEN = {"kernel_size": (3, 7), "sigma": (0.8, 2.0)}
UNEVEN_3D = {"kernel_size": (3, 5, 7), "sigma": (0.8, 1.0, 2.0)}

ROWS = [
    Row("PSNR", "", lambda m: m.PSNR(1), photos, psnr),
    Row("PSNR", "uint8", lambda m: m.PSNR(255), bytes_, partial(psnr, data_range=255), splits=False),
    Row("SSIM", "", lambda m: m.SSIM(1), photos, ssim),
    ssim_with("uint8", partial(ssim, data_range=255), bytes_, data_range=255),
    ssim_with("k1 and k2", partial(ssim, K1=0.2, K2=0.1), k1=0.2, k2=0.1),
    ssim_with("sigma", partial(ssim, win_size=7, sigma=0.8), kernel_size=7, sigma=0.8),
    ssim_with("uniform", partial(uniform, win_size=5), gaussian=False),
    ssim_with("uniform 3", partial(uniform, win_size=3), like_ignite=False, gaussian=False, kernel_size=3),
    ssim_with("uneven", partial(ssim_of_uneven_window, **UNEVEN), **UNEVEN),
    ssim_with("volumes", ssim, volumes, ndims=3),
    ssim_with(
        "uneven volumes",
        partial(ssim_of_uneven_window, **UNEVEN_3D),
        volumes,
        like_ignite=False,
        ndims=3,
        **UNEVEN_3D,
    ),
]
