# Completion for offloadd and offloadctl. It reads their --help, so it follows their flags.
_offloadd_complete() {
  local program=$1 word=$2 before=$3 commands command='' each choices
  commands=$("$program" --help | sed -n 's/^  \([a-z][a-z]*\) .*/\1/p')
  for each in "${COMP_WORDS[@]:1:COMP_CWORD-1}"; do
    [[ -z $command ]] && grep -qxF -- "$each" <<<"$commands" && command=$each
  done
  case $before in
    --dtype) choices='float32 bfloat16 float16' ;;
    --numa) choices='on off' ;;
    --storage) choices='ram nvme auto' ;;
    --optimizer)
      choices=$("$program" plan --help | sed -nE 's/,| or| \(.*//g; s/^ *--optimizer NAME +//p')
      ;;
    *)
      if [[ $word == -* ]]; then
        choices=$("$program" ${command:+"$command"} --help | grep -oE -- '--[a-z][a-z-]*' | sort -u)
      elif [[ -z $command && $before != --address ]]; then
        choices=$commands
      elif [[ $before == "$command" && $command =~ ^(inspect|drop|top|export)$ ]]; then
        # Names are users' text, and compgen would expand them: only plain ones are offered.
        choices=$(timeout 2 "$program" jobs --json 2>/dev/null |
          sed -nE 's/^ {6}"(id|name)": "([A-Za-z0-9_.-]+)",$/\2/p')
      fi
      ;;
  esac
  mapfile -t COMPREPLY < <(compgen -W "$choices" -- "$word")
}
complete -o default -F _offloadd_complete offloadd offloadctl
