# Sourced by ./run. Shows slow work as numbered stages, with their progress.

STAGES=()
STAGE_PREFIX=$'\1stage ' # Marks a title among other output, while planning.

say() { printf '== %s\n' "$*" >&2; }
die() { printf 'run: %s\n' "$*" >&2; exit 1; }
planning() { [[ -v PLANNING ]]; }

# Prints the latest line of its input, every 10 seconds at most.
show_progress() {
  local line latest='' due=$((SECONDS + 10)) start=$SECONDS
  while IFS= read -r line; do
    [[ $line != *[![:space:]]* ]] || latest=$line
    ((SECONDS >= due)) || continue
    printf '%s %3d s: %.100s\n' "$1" $((SECONDS - start)) "$latest" >&2
    due=$((SECONDS + 10))
  done
}

# stage TITLE COMMAND...: runs it. All its output is shown only if it fails.
stage() {
  local title=$1 number='[1/1]' i log status start=$SECONDS options=$-
  if planning; then
    echo "$STAGE_PREFIX$title"
    return
  fi
  for i in "${!STAGES[@]}"; do
    [[ ${STAGES[i]} != "$title" ]] || number="[$((i + 1))/${#STAGES[@]}]"
  done
  printf '%s %s\n' "$number" "$title" >&2
  log=$(mktemp)
  set +e # Testing the status with || would turn off -e inside the command too.
  (set -e; "${@:2}") 2>&1 | tee "$log" | show_progress "$number"
  status=${PIPESTATUS[0]}
  [[ $options != *e* ]] || set -e
  if ((status)); then
    cat "$log" >&2
    printf '%s failed: %s\n' "$number" "$title" >&2
  else
    grep -E ':[0-9]+: warning: ' "$log" >&2 || true
    printf '%s done in %d s\n' "$number" $((SECONDS - start)) >&2
  fi
  rm "$log"
  return "$status"
}

# in_stages COMMAND...: runs it twice. The first time, its stages only give their titles.
in_stages() {
  mapfile -t STAGES < <(PLANNING=1 "$@" | sed -n "s/^$STAGE_PREFIX//p" | awk '!seen[$0]++')
  "$@"
  STAGES=()
}

# together FIRST SECOND: runs both commands at once. The first prints only to standard error.
together() {
  if planning; then
    ($1)
    ($2)
  else
    $1 | $2 # Ctrl-C reaches both sides of a pipe, where it would not reach a background job.
  fi
}
