#!/usr/bin/env bash
reward=0
if [ "$(bash /app/total.sh 1 2 3)" = 6 ] && [ "$(bash /app/total.sh 40 -5 7)" = 42 ]; then
    reward=1
fi
echo "$reward" > /logs/verifier/reward.txt
