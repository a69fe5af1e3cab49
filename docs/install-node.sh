#!/usr/bin/env bash
# `ray up` runs this on each node, beside its copy of the project:
#   install-node.sh head [PACKAGE...]   chooses the versions, and writes them to pins/
#   install-node.sh worker              installs exactly those, however much later it starts
# Ray refuses a node whose Python differs from the head's, even in the patch number.
set -euo pipefail
cd "$(dirname "$0")"
role=${1:?Say head or worker.}

exec 9> .install.lock
flock 9  # Machines may share a home folder.

PATH=$PATH:$PWD/.uv/bin
command -v uv > /dev/null || python3 -m pip install --quiet --target .uv uv

python_version() { .venv/bin/python -c 'import platform; print(platform.python_version())' 2> /dev/null; }
install() { uv pip install --python .venv --compile-bytecode "$@"; }

if [[ $role == head ]]; then
  [[ $(python_version) == "$(< .python-version)".* ]] || uv venv --clear --python "$(< .python-version)"
  install --editable '.[microscopy]' "${@:2}"
  mkdir -p pins
  python_version > pins/python
  uv pip freeze --python .venv --exclude-editable --color never > pins/requirements.txt
else
  [[ $(python_version) == "$(< pins/python)" ]] || uv venv --clear --python "$(< pins/python)"
  install --editable '.[microscopy]' --requirements pins/requirements.txt
fi

# Ray's commands, the `ray stop` of `ray down` among them, find their programs through ~/.bashrc.
activate="source '$PWD/.venv/bin/activate'"
grep -qsxF "$activate" ~/.bashrc || printf '\n%s\n' "$activate" >> ~/.bashrc
