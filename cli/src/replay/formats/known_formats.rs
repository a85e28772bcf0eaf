//! The patterns of the built-in line formats.

pub struct KnownFormat {
    /// The format's name, which follows "as" in the report.
    pub name: &'static str,
    /// The alternative patterns for the start of a line, the most specific first. Each is also
    /// tried after a prefix, such as that of syslog.
    pub heads: &'static [&'static str],
    /// The pattern for the rest of the line. Any number of its leading fields may be present.
    pub tail: &'static str,
}

pub const KNOWN_FORMATS: &[KnownFormat] = &[
    // The common and combined formats of Apache and nginx. A virtual host is a prefix. A user's
    // name may have any text.
    KnownFormat {
        name: "an access log",
        heads: &[
            r#""$proxied_for" ${address:address} - ${user:text} [${time:time}] "#,
            r#"${address:address} "$proxied_for" - ${user:text} [${time:time}] "#,
            "${address:address} - ${user:text} [${time:time}] ",
            "${address:address} $identity $user [${time:time}] ",
            "$address - $user [${time:time}] ",
        ],
        tail: r#""$request" $status $bytes "$referrer" "$agent" "$forwarded""#,
    },
    KnownFormat {
        name: "HAProxy's HTTP log",
        heads: &[
            "${address:address}:${port:number} [${time:time}] $frontend $backend/$server \
                  ${_:word}/${_:word}/${_:word}/${_:word}/${_:word} ",
        ],
        tail: r#"$status $bytes $_ "$request""#,
    },
    KnownFormat {
        name: "HAProxy's TCP log",
        heads: &[
            "${address:address}:${port:number} [${time:time}] $frontend $backend/$server \
                  ${_:word}/${_:word}/${_:word} ",
        ],
        tail: "$bytes ",
    },
    KnownFormat {
        name: "Envoy's log",
        heads: &[
            r#"[${time:time}] "$request" ${status:number} $flags ${received_bytes:number} ${bytes:number} "#,
        ],
        tail: r#"$duration $upstream_time "$forwarded" "$agent" "$request_id" "$authority" "$upstream""#,
    },
    KnownFormat {
        name: "Istio's log",
        heads: &[
            r#"[${time:time}] "$request" ${status:number} $flags $details $termination "$failure" ${received_bytes:number} "#,
        ],
        tail: r#"$bytes $duration $upstream_time "$forwarded" "$agent" "$request_id" "$authority" "$upstream" $cluster $upstream_local $local ${address:address} "#,
    },
    // The first time in this format is that of the response.
    KnownFormat {
        name: "an Application Load Balancer's log",
        heads: &[
            "$type ${time:time} $balancer ${address:address}:${port:number} $target ${_:word} ${_:word} ${_:word} \
                  $status $target_status ${received_bytes:number} ${bytes:number} ",
        ],
        tail: r#""$request" "$agent" $cipher $protocol $target_group "$trace_id" "$domain" "$certificate" $priority $request_creation_time "#,
    },
    KnownFormat {
        name: "a Classic Load Balancer's log",
        heads: &[
            "${time:time} $balancer ${address:address}:${port:number} $target ${_:word} ${_:word} ${_:word} \
                  $status $target_status ${received_bytes:number} ${bytes:number} ",
        ],
        tail: r#""$request" "$agent""#,
    },
    // This format is last, because its patterns are the least specific.
    KnownFormat {
        name: "a custom access log",
        heads: &[
            r#"${address:address} [${time:time}] "$request" "#,
            r#"${address:address} ${user:text} [${time:time}] "$request" "#,
        ],
        tail: r#"$status $bytes "$referrer" "$agent" "$forwarded""#,
    },
];
