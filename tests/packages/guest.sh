#!/bin/bash
# Runs as root in the virtual machine of test_service.py, under a real systemd.
set -euxo pipefail
cd /test
conf=/etc/offloadd/offloadd.conf

as_user() { setpriv --reuid 1000 --regid 1000 --clear-groups "$@"; }
main_pid() { systemctl show -P MainPID offloadd; }
steps_go_on() {
  local goal=$(($(stat -c %s steps) + 3))
  timeout 120 sh -c "until [ \$(stat -c %s steps) -ge $goal ]; do sleep 0.2; done"
}
replaces_daemon() {
  local before
  before=$(main_pid)
  "$@"
  timeout 120 sh -c "while [ -e /proc/$before ]; do sleep 0.2; done"
  steps_go_on
}

# A typing error, noticed a few restarts later.
misconfigure() {
  echo 'thraeds = 2' >>$conf
  systemctl restart offloadd && return 1
  sleep 8
  sed -i /thraeds/d $conf
}

# train_through STORAGE EVENT...: a user's job meets each event, and ends with a calm run's bits.
train_through() {
  local storage=$1 trainer event steps hash
  shift
  rm -f stop
  as_user truncate -s 0 steps
  as_user ./trainer 1000000 ${storage:+"$storage"} >disturbed &
  trainer=$!
  steps_go_on
  as_user offloadctl jobs --json | grep '"owner": 1000'
  for event; do replaces_daemon eval "$event"; done
  touch stop
  wait $trainer
  rm stop
  read -r steps hash <disturbed
  [[ $(as_user ./trainer "$steps") == "$steps $hash" ]]
  echo "RESULT the same bits after $steps steps, through: $*"
}

dpkg -i offloadd.deb
systemctl is-active offloadd
systemctl is-enabled offloadd
[[ $(stat -c %U "/proc/$(main_pid)") == offloadd ]]
grep -E 'locked memory +unlimited' "/proc/$(main_pid)/limits"
systemd-analyze verify --recursive-errors=no --man=no offloadd.service
echo "RESULT $(systemd-analyze security --threshold=25 offloadd | tail -1)"
systemd-analyze security --threshold=25 offloadd >/dev/null

kill_it='systemctl kill -s KILL offloadd'
train_through '' 'systemctl restart offloadd' "$kill_it" 'dpkg -i offloadd.deb' misconfigure

# The guest has two NUMA nodes with a CPU each. A trainer that is bound to one gets that one.
for node in 0 1; do
  as_user truncate -s 0 steps
  as_user taskset -c "$(cat /sys/devices/system/node/node$node/cpulist)" ./trainer 1000000 &
  steps_go_on
  offloadctl jobs --json | grep "\"numa_node\": $node"
  pages=$(grep offloadd-state "/proc/$(main_pid)/numa_maps")
  [[ $pages == *" N$node="* && $pages != *" N$((1 - node))="* ]]
  touch stop
  wait $!
  rm stop
done
echo 'RESULT pages are on the node of their trainer'
sed -i -E 's/^#(numa = off)/\1/' $conf
systemctl restart offloadd
as_user taskset -c 0 ./trainer 1000000 &
steps_go_on
offloadctl jobs --json | grep '"numa_node": [0-9]' && exit 1
touch stop
wait $!
rm stop

# All that the sandbox might get in the way of.
sed -i -E 's/^#(nvme-dir|metrics|listen|tls-|token-file)/\1/' $conf
install -o offloadd -m 600 cert.pem key.pem token /etc/offloadd
mkdir /etc/systemd/system/offloadd.service.d
printf '[Service]\nWatchdogSec=10\n' >/etc/systemd/system/offloadd.service.d/test.conf
systemctl daemon-reload
systemctl restart offloadd
calm=$(main_pid)
OFFLOADD_TLS_CA=cert.pem OFFLOADD_TOKEN_FILE=token offloadctl --address 127.0.0.1:7800 status
exec 3<>/dev/tcp/127.0.0.1/7801
printf 'GET /metrics HTTP/1.0\r\n\r\n' >&3
grep offloadd_threads <&3
sleep 15
[[ $(main_pid) == "$calm" ]]
train_through nvme "$kill_it" 'systemctl kill -s STOP offloadd'

journalctl -u offloadd -o short --no-pager | tee journal
grep 'Watchdog timeout' journal
grep 'offloadd\[[0-9]*\]: job .* was taken over' journal
grep -E 'pread|may not survive' journal && exit 1
journalctl -u offloadd -p err --no-pager | grep "no setting 'thraeds'"
systemctl status offloadd --no-pager

dpkg --purge offloadd
[[ ! -e /run/offloadd/offloadd.sock && ! -e $conf ]]
echo 'RESULT passed'
