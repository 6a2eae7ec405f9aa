#!/bin/sh -e
# Usage: unpacked.sh ROOT SCRIPT
# Runs SCRIPT as if the packages in ROOT were installed. It needs a mount namespace of its own.
# ROOT/system leads to the Debian 12 that they are for, which is this machine unless it says otherwise.
root=$1
system=$(readlink "$root/system" || echo /)
export PATH=/usr/sbin:/usr/bin:/sbin:/bin LC_ALL=C.UTF-8
if [ "$system" != / ]; then
    mount -t proc proc "$system/proc"
fi
run=$system/run
mount -t tmpfs run "$run"
mount -t tmpfs log "$system/var/log"
mkdir "$run/etc" "$run/work"
mount -t overlay etc -o "lowerdir=$root/etc:$system/etc,upperdir=$run/etc,workdir=$run/work" "$system/etc"
mount -t overlay lib -o "lowerdir=$root/lib:$root/usr/lib:$system/usr/lib" "$system/usr/lib"
for folder in /usr/bin /usr/sbin /usr/share; do
    mount -t overlay usr -o "lowerdir=$root$folder:$system$folder" "$system$folder"
done
exec chroot "$system" sh -ec "$2"
