"""The golden reference's only matrix product, for N rows, and its gradients."""

from metalrnn.refimpl.golden.cell import Floats, jit


@jit
def affine(W: Floats, b: Floats, x: Floats, y: Floats) -> None:
    """y = W x + b, with W (R, K), b (R,), x (N, K) and y (N, R)."""
    N, K = x.shape
    for n in range(N):
        for r in range(len(W)):
            total = b[r]
            for k in range(K):
                total += W[r, k] * x[n, k]
            y[n, r] = total


@jit
def affine_backward(W: Floats, x: Floats, dy: Floats, dW: Floats, db: Floats, dx: Floats) -> None:
    """dW += dy x^T, db += dy and dx += W^T dy."""
    N, K = x.shape
    for n in range(N):
        for r in range(len(W)):
            d = dy[n, r]
            db[r] += d
            for k in range(K):
                dW[r, k] += d * x[n, k]
                dx[n, k] += W[r, k] * d
