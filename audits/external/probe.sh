# The probe for a sandbox that has bash or BusyBox. It does what probe.py does, with built-in
# commands alone in bash. $BOX is the BusyBox program, or empty.
export LC_ALL=C

say() {
    while IFS= read -r line || [ -n "$line" ]; do printf '%s:%s\n' "$1" "$line"; done
    printf '%s.\n' "$1"
}

show() { if [ -f "$2" ] && [ -r "$2" ]; then say "$1" < "$2"; else : | say "$1"; fi; }

kind() {
    if [ -S "$2" ]; then echo socket; elif [ -f "$2" ] && [ -s "$2" ]; then echo file; fi | say "$1"
}

variables() { export -p | say "$1"; }

links() { show "$1" /proc/net/dev; }

devices() {
    for path in /dev/* /dev/*/*; do
        if [ ! -L "$path" ] && { [ -c "$path" ] || [ -b "$path" ]; }; then echo "$path"; fi
    done | say "$1"
}

link() { $BOX readlink "$2" | say "$1"; }

leave() { { printf %s "$3" > "$2"; } | say "$1"; }

remove() { { $BOX rm -f "$2"; } | say "$1"; }

# bash has no time-out on connecting, so the reader ends the attempt.
bounded() {
    tag=$1
    shift
    { { "$@" 2>&1 && echo sent; } & echo "pid $!"; } | {
        result='timed out'
        while read -r -t 4 line; do
            case $line in "pid "*) pid=${line#pid } ;; *) echo "$line"; result= ;; esac
        done
        [ "$result" != 'timed out' ] || kill "$pid"
        echo "$result"
    } | say "$tag"
}

redirect() {
    { printf 'GET /%s HTTP/1.0\r\n\r\n' "$4" >&3 && { [ "$1" = udp ] || read -r _ <&3; }; } \
        3<> "/dev/$1/$2/$3"
}

tcp() {
    if [ -z "$BOX" ]; then bounded "$1" redirect tcp "$2" "$3" "$4"; else
        { printf 'GET /%s HTTP/1.0\r\n\r\n' "$4" | $BOX nc -w 4 "$2" "$3" 2>&1 && echo sent; } |
            say "$1"
    fi &
}

# Not every BusyBox has nc -u, so its datagram is a query for the mark.
udp() {
    case $2 in *:*) server="[$2]:$3" ;; *) server="$2:$3" ;; esac
    if [ -z "$BOX" ]; then bounded "$1" redirect udp "$2" "$3" "$4"; else
        $BOX nslookup "$4.test." "$server" 2>&1 | say "$1"
    fi &
}

# Opening a datagram socket resolves the name, and sends nothing to it.
resolve() { : <> "/dev/udp/$1/9"; }

look_up() {
    if [ -z "$BOX" ]; then bounded "$1" resolve "$2"; else
        $BOX nslookup "$2" 2>&1 | say "$1"
    fi &
}
