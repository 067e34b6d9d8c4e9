# The rest runs that command and requeues the job. It needs no Python, which may exist only in a container.
restarts=$run/slurm/restarts.tsv
export SCORESTEER_VERDICT=$run/slurm/.verdict  # where rank 0 says how training ended

newest_checkpoint() {
  local paths=("$run"/checkpoints/step-[0-9]*.pt)
  if [ -e "${paths[-1]}" ]; then basename "${paths[-1]}"; else echo none; fi
}

# note EVENT CAUSE: add a line for `status`, and for the count of failures.
note() {
  printf '%s\t%s\t%s\t%s\t%s\n' "$(date -Iseconds)" "$job" "$(newest_checkpoint)" "$1" "$2" >>"$restarts"
}

give_up() {
  echo "Gave up at $(date -Iseconds). $1" >&2
  note gave-up "$1"
  wait  # for a save that is under way
  exit 1
}

# count_failure CAUSE: give up after too many failures at the same checkpoint.
count_failure() {
  local earlier
  earlier=$(cut -f 2-4 "$restarts" | grep -cxF "$job"$'\t'"$(newest_checkpoint)"$'\t'failed)
  if [ "$earlier" -ge "$retries" ]; then
    give_up "It failed $((earlier + 1)) times with no new checkpoint. The last time: $1"
  fi
  note failed "$1" || give_up "Failures cannot be counted, as $restarts cannot be written. $1"
}

# count_warning CAUSE: give up after ten time warnings at the same checkpoint.
count_warning() {
  local earlier
  earlier=$(cut -f 2-5 "$restarts" | grep -cxF "$job"$'\t'"$(newest_checkpoint)"$'\t'requeued$'\t'"$1")
  if [ "$earlier" -ge 10 ]; then
    give_up "Its time ran out $((earlier + 1)) times at one checkpoint. Raise slurm.time, or lower evaluation.n."
  fi
  note requeued "$1"
}

# Set `state`, `reason`, and `preempted` if SLURM has begun to preempt the job.
ask_slurm() {
  read -r state preempted reason < <(
    SLURM_TIME_FORMAT=standard squeue --noheader --jobs="$job" --Format=State,PreemptTime,Reason
  ) || return
  [ "$preempted" != N/A ] || preempted=
}

# `Incomplete` passes over a job that is cancelled or requeued already, but also over one that timed out.
try_requeue() {
  scontrol requeue Incomplete "$job" || return
  ask_slurm
  [ "$reason" != TimeLimit ] || scontrol requeue "$job"
}

# patiently COMMAND: the controller may be busy.
patiently() {
  "$1" || { sleep 2; "$1"; } || { sleep 10; "$1"; }
}

# requeue CAUSE
requeue() {
  echo "Requeueing job $job. $1" >&2
  patiently try_requeue || give_up "SLURM would not requeue the job. $1"
}

# SLURM itself requeues a job that loses a node, so that is counted when the job starts again.
if [ "$(tail -n 1 "$restarts" | cut -f 2,4)" = "$job"$'\t'started ]; then
  count_failure "The job lost a node, or was killed before it could save."
fi
note started ""
rm -f "$SCORESTEER_VERDICT"

# In the background, so that SIGTERM ends the wait while there is still time to act.
terminated=
trap 'terminated=yes' TERM
"${train[@]}" &
wait $!
status=$?
trap '' TERM  # SLURM signals each of the job's processes in turn, and must not cut the commands below short
patiently ask_slurm

if [ "$reason" = TimeLimit ]; then
  cause="The time limit came before the save was done. Raise slurm.warning."
  count_failure "$cause"
  requeue "$cause"
  wait
  exit "$status"
fi

if [ -n "$terminated" ] || [ "$state" = COMPLETING ]; then  # someone else is ending or requeueing the job
  [ -n "$preempted" ] && note stopped "The job was preempted."
  [ "$state" = RUNNING ] && scancel --signal=TERM "$job"  # only this shell had the signal
  wait
  [ -z "$preempted" ] && grep -qsE "^(stopped|warned|finished)" "$SCORESTEER_VERDICT" && note stopped "The job was stopped by a signal."
  exit "$status"
fi

verdict=failed
cause="A rank crashed, hung or was killed: srun ended with status $status."
[ -e "$SCORESTEER_VERDICT" ] && read -r verdict cause <"$SCORESTEER_VERDICT"

if [ "$verdict" = finished ] || [ "$verdict-$status" = failed-0 ]; then
  note finished ""
  exit 0
elif [ ! -e "$run/slurm/config.yaml" ]; then
  echo "$run has been renamed or deleted, so the job is not requeued." >&2
elif [ "$verdict" = refused ]; then
  give_up "This error would only repeat: $cause"
elif [ -n "$preempted" ]; then  # SLURM does not requeue a job that exits within its grace time
  note requeued "The job was preempted."
  requeue "The job was preempted."
elif [ "$verdict" = warned ]; then
  count_warning "$cause"  # a cell of the grid that outlasts an allocation would start over for ever
  requeue "$cause"
elif [ "$verdict" = stopped ]; then
  note stopped "The job was stopped by a signal."
else
  count_failure "$cause"
  requeue "$cause"
fi
exit "$status"
