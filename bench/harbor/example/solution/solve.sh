#!/usr/bin/env bash
sed -i 's/((number))/((total + number))/' /app/total.sh
