//! Parses a Redis URL into addresses and credentials. No error quotes the URL, because any part of
//! it may be a password.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::path::PathBuf;

use redis::{ConnectionAddr, IntoConnectionInfo};

use super::Address;
use super::password::Password;
use super::tls::Tls;
use crate::redis::error::{StoreError, StoreErrorKind};

const MAX_URL_BYTES: usize = 8192;
const SENTINEL_PORT: u16 = 26_379;
const OPTIONS: [&str; 13] = [
    "sentinel",
    "sentinel_user",
    "sentinel_password",
    "sentinel_password_file",
    "password_file",
    "ca",
    "cert",
    "key",
    "family",
    "ssl_cert_reqs",
    "db",
    "user",
    "pass",
];
/// How many of the last [`OPTIONS`] are read by the `redis` crate, and only for a Unix socket.
const UNIX_OPTION_COUNT: usize = 3;

#[derive(Default)]
pub(in crate::redis::store) struct Login {
    pub(super) user: Option<String>,
    pub(super) password: Option<Password>,
    pub(super) database: i64,
}

pub(in crate::redis::store) struct Location {
    /// The server, some nodes of a cluster, or the sentinels.
    pub(in crate::redis::store) seeds: Vec<Address>,
    pub(super) login: Login,
    /// The primary's name in the sentinels' configuration, and the sentinels' credentials.
    pub(in crate::redis::store) sentinel: Option<(String, Login)>,
    pub(super) tls: Option<Tls>,
    /// Filters a hostname's addresses by IP version.
    pub(super) family: fn(&SocketAddr) -> bool,
}

fn create_url_error(reason: &str) -> StoreError {
    StoreError::new(
        StoreErrorKind::InvalidUrl,
        format!(
            "the Redis URL {reason}; expected a URL like \"redis://user:password@host:6379/0\""
        ),
    )
}

impl Location {
    pub(in crate::redis::store) fn parse(url: &str) -> Result<Self, StoreError> {
        if url.len() > MAX_URL_BYTES {
            return Err(create_url_error(&format!(
                "is longer than {MAX_URL_BYTES} bytes: it has {}",
                url.len()
            )));
        }
        let urls = split_by_host(url.trim())?;
        let create_parse_error = || {
            create_url_error(
                "needs a host name or address, with IPv6 in brackets, and a port up to 65535",
            )
        };
        let parsed = urls
            .iter()
            .map(|url| redis::parse_redis_url(url).ok_or_else(create_parse_error));
        let parsed = parsed.collect::<Result<Vec<_>, _>>()?;
        let mut options: HashMap<_, _> = parsed[0].query_pairs().into_owned().collect();
        let is_unix = parsed[0].scheme().ends_with("unix");
        let known_options = &OPTIONS[..OPTIONS.len() - if is_unix { 0 } else { UNIX_OPTION_COUNT }];
        if parsed[0].fragment().is_some()
            || options.keys().any(|name| !known_options.contains(&&**name))
        {
            return Err(create_url_error(&format!(
                "has an option that is none of {}",
                known_options.join(", ")
            )));
        }

        let has_tls = matches!(parsed[0].scheme(), "rediss" | "valkeys");
        let mut seeds = Vec::new();
        let mut login = Login::default();
        for mut url in parsed {
            if options.contains_key("sentinel") && url.port().is_none() {
                let _ = url.set_port(Some(SENTINEL_PORT));
            }
            if has_tls {
                // TLS is set up here, and the `redis` crate is built without it.
                let _ = url.set_scheme("redis");
            }
            let info = url.into_connection_info();
            let info = info.map_err(|_| {
                create_url_error("needs a database number after its host, or for a Unix socket, an absolute path")
            })?;
            seeds.push(match info.addr().clone() {
                ConnectionAddr::Tcp(host, port) => Address::Tcp(host, port),
                ConnectionAddr::Unix(path) => Address::Unix(path),
                _ => return Err(create_parse_error()),
            });
            let settings = info.redis_settings();
            let user = settings.username().map(Into::into);
            let password = settings
                .password()
                .map(|text| Password::from_text(text.into()));
            login = Login {
                user,
                password,
                database: settings.db(),
            };
        }
        let mut take = |name| options.remove(name);
        login.password = choose_password(login.password, "password_file", take("password_file"))?;
        if login.user.is_some() && login.password.is_none() {
            return Err(create_url_error(
                "has a user and no password, which comes after a colon",
            ));
        }

        let sentinel_password = choose_password(
            take("sentinel_password").map(Password::from_text),
            "sentinel_password_file",
            take("sentinel_password_file"),
        )?;
        let sentinel_login = Login {
            user: take("sentinel_user"),
            password: sentinel_password,
            database: 0,
        };
        let sentinel = take("sentinel").map(|name| (name, sentinel_login));
        if sentinel.as_ref().is_some_and(|(name, _)| name.is_empty()) {
            return Err(create_url_error("needs the primary's name after sentinel="));
        }
        let [ca, cert, key] = ["ca", "cert", "key"].map(|name| take(name).map(to_absolute_path));
        let tls = match (has_tls, ca, cert, key) {
            (true, _, cert, key) if cert.is_some() != key.is_some() => {
                return Err(create_url_error("needs both cert and key, or neither"));
            }
            (true, ca, cert, key) => Some(Tls::new(ca, cert.zip(key))?),
            (false, None, None, None) => None,
            (false, ..) => {
                return Err(create_url_error(
                    "names certificates, so it must begin with rediss://",
                ));
            }
        };
        // Providers add these two for other languages' clients.
        if take("ssl_cert_reqs").is_some_and(|value| !value.to_lowercase().ends_with("required")) {
            return Err(create_url_error(
                "turns verification off; to trust a self-signed certificate, give it as ca",
            ));
        }
        let family: fn(&SocketAddr) -> bool = match take("family").as_deref() {
            None | Some("0") => |_| true,
            Some("4") => SocketAddr::is_ipv4,
            Some("6") => SocketAddr::is_ipv6,
            Some(family) => {
                return Err(create_url_error(&format!(
                    "has the family {}, which is none of 0, 4 and 6",
                    crate::rule::quote(family)
                )));
            }
        };
        Ok(Self {
            seeds,
            login,
            sentinel,
            tls,
            family,
        })
    }
}

/// Resolves `path` now, because the file is read again for each connection, perhaps after the
/// working directory has changed.
fn to_absolute_path(path: String) -> PathBuf {
    std::path::absolute(&path).unwrap_or_else(|_| path.into())
}

/// Returns the URL's own `password`, or that of the file at `path`, which the URL has in `option`.
fn choose_password(
    password: Option<Password>,
    option: &str,
    path: Option<String>,
) -> Result<Option<Password>, StoreError> {
    match (password, path) {
        (Some(_), Some(_)) => Err(create_url_error(&format!(
            "has both a password and {option}"
        ))),
        (None, Some(path)) => Password::from_file(option, to_absolute_path(path)).map(Some),
        (password, None) => Ok(password),
    }
}

/// Splits `scheme://login@one,two/rest` into one URL for each host.
fn split_by_host(url: &str) -> Result<Vec<String>, StoreError> {
    let is_known_scheme = |(scheme, _): &(&str, &str)| {
        let scheme = scheme.to_ascii_lowercase();
        matches!(&*scheme, "redis" | "rediss" | "valkey" | "valkeys") || scheme.ends_with("unix")
    };
    let Some((scheme, rest)) = url.split_once("://").filter(is_known_scheme) else {
        return Err(create_url_error(
            "does not begin with redis://, rediss:// or unix://",
        ));
    };
    let (login, rest) = rest.split_at(rest.rfind('@').map_or(0, |at| at + 1));
    // Otherwise a part of the password would be taken for the host, and be shown in messages.
    if login.contains(['/', '?', '#']) {
        return Err(create_url_error(
            "needs each / ? # and @ in a password or an option to be percent-encoded",
        ));
    }
    let (hosts, rest) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    // An option in the host or the path would be shown in messages too.
    if hosts.contains(['=', '&', ';'])
        || rest
            .split('?')
            .next()
            .is_some_and(|path| path.contains("pass") && path.contains('='))
    {
        return Err(create_url_error(
            "has an option before the ? that begins them",
        ));
    }
    // A plus sign in a password is itself, and not a space as in a web form.
    let rest = rest.replace('+', "%2B");
    Ok(hosts
        .split(',')
        .map(|host| format!("{scheme}://{login}{}{rest}", host.trim()))
        .collect())
}
