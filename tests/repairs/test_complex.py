"""Complex numbers as two floats, and the Fourier transforms that are built on them."""

import operator
from functools import partial

import pytest
import torch

LOOSE = {"rtol": 1e-4, "atol": 1e-4}


def drawn(*shape):
    return torch.randn(shape, dtype=torch.complex64)


def test_arithmetic_and_its_gradients(agree):
    x, y = drawn(3, 5), drawn(5)
    for function in (operator.add, operator.sub, operator.mul, operator.truediv):
        agree(function, x, y, gradients=True)
        agree(lambda x, y, f=function: (f(x, y.real), f(x.mT, 2 - 1j), f(3, x)), x, y)
    for function in (torch.abs, torch.angle, torch.sgn, torch.exp, torch.sqrt, torch.log):
        agree(function, x, gradients=True)
    agree(lambda x, y: (x == y, x != x, torch.where(x.real > 0, x, y), -x, x**2), x, y)
    agree(lambda x: (x / (x * 1e30), (x * 1e30).abs() / 1e30, (x * 0).sgn()), x)
    agree(torch.polar, x.real.abs(), y.imag, gradients=True)
    agree(torch.complex, x.real, y.imag, gradients=True)


def test_conversions_moves_and_sums(agree):
    x, index = drawn(4, 6), torch.tensor([3, 0, 3])
    agree(lambda x: (x.conj().clone(), x.conj().imag.clone(), x.bool(), x.real.to(x.dtype)), x)
    agree(lambda x: (torch.full_like(x, 1 + 2j), torch.cat([x, x]).flip(1), x.mT.contiguous()), x)
    agree(lambda x: (x.sum(), x.sum(0), x.mean(1), x.cumsum(1), x[0, 0].sum()), x)
    agree(lambda x, index: x[index], x, index, gradients=True)
    agree(lambda x, y: x @ y.mH, x, drawn(5, 6), gradients=True)
    agree(partial(torch.addmm, beta=1j, alpha=2), drawn(5), x, drawn(6, 5))


def test_a_rotary_embedding(agree):
    def rotated(x):
        angles = torch.outer(torch.arange(5, device=x.device), x.new_tensor([1, 0.1, 0.01]))
        pairs = torch.view_as_complex(x.unflatten(-1, (3, 2)))
        return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(-2)

    agree(rotated, torch.randn(2, 5, 6), gradients=True)


@pytest.mark.parametrize("length", [1, 2, 15, 67, 400, 521])
def test_a_transform_of_any_length(agree, length):
    agree(partial(torch.fft.fft, norm="ortho"), drawn(2, length), **LOOSE)
    agree(partial(torch.fft.rfft, norm="ortho"), torch.randn(2, length), **LOOSE)
    agree(partial(torch.fft.irfft, n=length, norm="ortho"), drawn(2, length // 2 + 1), **LOOSE)


def test_transforms_over_several_dimensions_and_their_gradients(agree):
    agree(partial(torch.fft.ifftn, dim=(2, 0)), drawn(3, 2, 6), gradients=True)
    agree(torch.fft.rfft2, torch.randn(2, 5, 6), gradients=True)
    agree(partial(torch.fft.irfftn, s=(3, 7), dim=(1, 0)), drawn(4, 3), gradients=True)


def test_a_spectrogram_and_its_inverse(agree):
    def filtered(x):
        window = torch.hann_window(16, device=x.device)
        bins = torch.stft(x, 16, window=window, return_complex=True)
        return torch.istft(bins * bins.abs(), 16, window=window)

    agree(filtered, torch.randn(2, 50), gradients=True, **LOOSE)
