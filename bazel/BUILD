# Repository rules and macros. setup.sh installs what they look for.
