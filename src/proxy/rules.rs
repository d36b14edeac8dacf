//! Which proxy serves which address. The rules are those of Go, and so of kubectl; the crates at
//! hand differ from them on loopback, ports, subdomains and empty entries.

use std::fmt;
use std::net::IpAddr;

use anyhow::{Context, Result};
use http::Uri;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use ipnet::IpNet;

const SOCKS_PORT: u16 = 1080;

/// Not `Debug`: a proxy's URL can hold a password.
#[derive(Clone)]
pub enum Proxies {
    None,
    /// A kubeconfig's `proxy-url`, from which nothing is exempt.
    Always(String),
    /// `HTTPS_PROXY` and `NO_PROXY`. Plain HTTP goes direct: it is how a node's metadata service gives out credentials.
    ForHttps {
        url: String,
        exempt: String,
    },
}

pub(super) struct Proxy {
    pub address: Uri,
    pub login: Intercept,
}

impl Proxies {
    pub fn from_environment() -> Self {
        let first = |names: [&str; 2]| {
            names.into_iter().find_map(|name| std::env::var(name).ok().filter(|value| !value.trim().is_empty()))
        };
        let exempt = first(["NO_PROXY", "no_proxy"]).unwrap_or_default();
        first(["HTTPS_PROXY", "https_proxy"]).map_or(Self::None, |url| Self::ForHttps { url, exempt })
    }

    pub(super) fn origin(&self) -> &'static str {
        if matches!(self, Self::Always(_)) { "proxy-url" } else { "HTTPS_PROXY" }
    }

    pub(super) fn choose(&self, target: &Uri) -> Result<Option<Proxy>> {
        let url = match self {
            Self::Always(url) => url,
            Self::ForHttps { url, exempt } if target.scheme_str() == Some("https") && !is_exempt(target, exempt) => url,
            _ => return Ok(None),
        };
        let fix = "write http://, https:// or socks5://, then host:port, and percent-encode any password";
        Proxy::parse(url, target).map(Some).with_context(|| format!("{} is not a proxy's URL; {fix}", self.origin()))
    }
}

impl Proxy {
    fn parse(url: &str, target: &Uri) -> Option<Self> {
        let url = url.trim();
        let url = if url.contains("://") { url.to_owned() } else { format!("http://{url}") };
        let login = Matcher::builder().all(url).build().intercept(target)?;
        let given = login.uri();
        let address = match given.scheme_str()? {
            "http" | "https" => given.clone(),
            "socks5" | "socks5h" => {
                format!("socks5://{}:{}", given.host()?, given.port_u16().unwrap_or(SOCKS_PORT)).parse().ok()?
            }
            _ => return None,
        };
        // An unescaped `/` or `@` in a password leaves a part of it where the host or port should be.
        let (host, authority) = (given.host()?, given.authority()?.as_str());
        let whole = !authority.contains('@') && (authority == host || given.port_u16().is_some());
        whole.then_some(Self { address, login })
    }

    pub fn is_socks(&self) -> bool {
        self.address.scheme_str() == Some("socks5")
    }
}

impl fmt::Display for Proxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the proxy {}", self.address.authority().map_or("", |authority| authority.as_str()))
    }
}

fn is_exempt(target: &Uri, list: &str) -> bool {
    let host = target.host().unwrap_or_default().to_ascii_lowercase();
    let (address, port) = (ip(&host), target.port_u16().unwrap_or(443));
    let covers = |entry: &str| {
        if let Ok(network) = entry.parse::<IpNet>() {
            return address.is_some_and(|address| network.contains(&address));
        }
        let (name, same_port) = match entry.rsplit_once(':').filter(|_| ip(entry).is_none()) {
            Some((name, only)) => (name, only.is_empty() || only.parse() == Ok(port)),
            None => (entry, true),
        };
        let name = if name.starts_with("*.") { &name[1..] } else { name };
        let same_host = match (address, host.strip_suffix(name)) {
            (Some(_), _) => ip(name) == address,
            (None, Some(client)) => name.starts_with('.') || client.is_empty() || client.ends_with('.'),
            (None, None) => false,
        };
        entry == "*" || (same_port && same_host && !name.is_empty())
    };
    host == "localhost"
        || address.is_some_and(|address| address.is_loopback())
        || list.to_ascii_lowercase().split(',').map(str::trim).any(covers)
}

fn ip(host: &str) -> Option<IpAddr> {
    host.trim_matches(['[', ']']).parse().ok().map(|address: IpAddr| address.to_canonical())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(url: &str, exempt: &str, target: &str) -> Result<Option<String>> {
        let proxies = Proxies::ForHttps { url: url.into(), exempt: exempt.into() };
        Ok(proxies.choose(&target.parse().unwrap())?.map(|proxy| proxy.address.to_string()))
    }

    #[test]
    fn no_proxy_exempts_what_it_does_in_go() {
        for (exempt, direct, proxied) in [
            ("", "localhost:6443 127.8.0.1 [::1]:6443", "example.com example.com. 10.0.0.1"),
            ("Example.com", "example.com api.EXAMPLE.com:6443", "badexample.com example.com.au"),
            (".example.com", "api.example.com", "example.com"),
            ("*.example.com", "a.b.example.com", "example.com"),
            ("example.com:443", "example.com api.example.com:443", "example.com:6443"),
            (" ,10.0.0.0/8, fd00::/8,", "10.96.0.1 [fd00::1]:6443", "11.0.0.1 [fe00::1] example.com"),
            ("10.0.0.1:6443,fd00::1,[fd00::2]:1", "10.0.0.1:6443 [fd00::1] [fd00::2]:1", "10.0.0.1 [fd00::2]"),
            (":443,%%,é", "localhost", "example.com 10.0.0.1"),
            ("other,*", "example.com 10.0.0.1", "_"),
        ] {
            let is_proxied = |host| chosen("proxy:3128", exempt, &format!("https://{host}")).unwrap().is_some();
            assert_eq!(direct.split(' ').find(|host| is_proxied(*host)), None, "{exempt}");
            assert_eq!(proxied.split(' ').find(|host| *host != "_" && !is_proxied(*host)), None, "{exempt}");
        }
        assert_eq!(chosen("proxy:3128", "", "http://example.com").unwrap(), None);
    }

    #[test]
    fn a_proxy_is_read_as_people_write_it_and_a_password_is_never_shown() {
        let address = |url| chosen(url, "", "https://example.com");
        for (url, expected) in [
            (" proxy:3128/\n", "http://proxy:3128/"),
            ("me:secret@proxy", "http://proxy/"),
            ("socks5h://proxy", "socks5://proxy:1080/"),
        ] {
            assert_eq!(address(url).unwrap().as_deref(), Some(expected));
        }
        for url in
            ["socks4://proxy", "http://me:secret/1@proxy", "http://me:a@secret@proxy", "http://me:secret 1@proxy"]
        {
            let error = format!("{:#}", address(url).unwrap_err());
            assert!(error.starts_with("HTTPS_PROXY is not") && !error.contains("secret"), "{error}");
        }
    }
}
