#!/bin/sh
# Install the last commit as a user would, into clean environments outside the checkout.
set -eu
repository=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
git clone --quiet "$repository" source
cp -r source/examples source/constraints.txt .

start() {
    "${PYTHON:-python3}" -m venv "$1"
    "$1/bin/pip" install --quiet "$(grep '^torch==' constraints.txt)"
}

expect() {
    text=$1
    shift
    "$@" > output 2>&1 || true
    grep -F -- "$text" output || { cat output; echo "Expected: $text"; exit 1; }
}

echo "A wheel, with torch alone"
start wheel
wheel/bin/pip wheel --quiet --no-deps ./source
wheel/bin/pip install --quiet precision_plugin-*.whl
expect "promoted ['attention'" wheel/bin/python examples/plain_loop.py
expect '"dtype"' wheel/bin/precision-plugin probe --json
expect "[lightning]" wheel/bin/python -c "from precision_plugin import SafeMixedPrecision"
expect "[deepspeed]" wheel/bin/python -c "import precision_plugin.deepspeed"
expect "[report]" wheel/bin/precision-plugin report .

echo "A git URL, with extras"
start git
git/bin/pip install --quiet --constraint constraints.txt \
    "precision-plugin[lightning,report] @ git+file://localhost$scratch/source"
cat > train.py <<'PYTHON'
import lightning as L, torch
from precision_plugin import SafeMixedPrecision

class Task(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.hot = torch.nn.Linear(4, 4)
        self.hot.weight.data *= 1e6

    def training_step(self, x):
        return (self.hot(x).float() * 1e-6).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

L.Trainer(precision=SafeMixedPrecision("fp16"), max_epochs=1).fit(Task(), torch.randn(9, 8, 4))
PYTHON
expect 'exclude=["hot"]' git/bin/python train.py
expect "Wrote" git/bin/precision-plugin report lightning_logs
