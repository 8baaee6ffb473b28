//! The lines of pg_hba.conf that bear on a pooler's clients.
//!
//! The text is read here because `pg_hba_file_rules` drops the quotes that tell a role named
//! `"all"` from the keyword, and PgBouncer skips any line that it cannot read, `reject` too.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    pub origin: Origin,
    pub databases: Names,
    /// Whether the database field holds `sameuser`.
    pub same_user: bool,
    pub roles: Names,
    pub method: Method,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Origin {
    Socket,
    /// `tls` is `None` where either will do.
    Tcp {
        network: Network,
        tls: Option<bool>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Network {
    /// Has no bit outside the mask: PgBouncer would match nothing with one.
    address: IpAddr,
    mask: IpAddr,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Names {
    all: bool,
    listed: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Method {
    Reject,
    Trust,
    Peer,
    Password,
    Md5,
    Scram,
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("line {line}: PgBouncer cannot enforce {what}")]
pub struct Inexpressible {
    pub line: usize,
    pub what: String,
}

struct Token {
    text: String,
    /// Only a token that starts with a quote loses its special meaning.
    quoted: bool,
}

pub fn parse(text: &str) -> Result<Vec<Rule>, Inexpressible> {
    let mut rules = Vec::new();
    let mut lines = (1..).zip(text.split('\n').map(|line| line.trim_end_matches('\r')));
    while let Some((line, mut piece)) = lines.next() {
        let mut record = String::new();
        while let Some(continued) = piece.strip_suffix('\\') {
            record.push_str(continued);
            piece = lines.next().map_or("", |(_, next)| next);
        }
        record.push_str(piece);
        rules.extend(rules_of(&fields(&record)).map_err(|what| Inexpressible { line, what })?);
    }
    Ok(rules)
}

/// Splits as PostgreSQL does: a comma straight after a token continues its field.
fn fields(record: &str) -> Vec<Vec<Token>> {
    let is_separator = |c: char| matches!(c, ' ' | '\t' | '\r' | ',');
    let mut fields: Vec<Vec<Token>> = Vec::new();
    let mut chars = record.chars().peekable();
    let mut field_goes_on = false;
    loop {
        while chars.next_if(|&c| is_separator(c)).is_some() {}
        if matches!(chars.peek(), None | Some('#')) {
            return fields;
        }
        let mut token = Token { text: String::new(), quoted: chars.peek() == Some(&'"') };
        let mut in_quotes = false;
        while let Some(c) = chars.next_if(|&c| in_quotes || !(is_separator(c) || c == '#')) {
            if c != '"' || (in_quotes && chars.next_if_eq(&'"').is_some()) {
                token.text.push(c);
            } else {
                in_quotes = !in_quotes;
            }
        }
        match fields.last_mut() {
            Some(field) if field_goes_on => field.push(token),
            _ => fields.push(vec![token]),
        }
        field_goes_on = chars.peek() == Some(&',');
    }
}

fn rules_of(fields: &[Vec<Token>]) -> Result<Vec<Rule>, String> {
    let Some(first) = fields.first() else { return Ok(vec![]) };
    let kind = first[0].text.as_str();
    let tls = match kind {
        // PgBouncer has no GSSAPI encryption, so none of its clients meets such a line.
        "hostgssenc" => return Ok(vec![]),
        "local" | "host" | "hostnogssenc" => None,
        "hostssl" => Some(true),
        "hostnossl" => Some(false),
        other => return Err(format!("`{other}`")),
    };
    let [_, databases, roles, rest @ ..] = fields else { return Err(INCOMPLETE.into()) };
    let databases: Vec<&Token> = databases.iter().filter(|name| !name.is("replication")).collect();
    if databases.is_empty() {
        return Ok(vec![]);
    }
    if let Some(keyword) = databases.iter().find(|name| name.is("samerole") || name.is("samegroup"))
    {
        return Err(format!("`{}`", keyword.text));
    }
    if let Some(group) = roles.iter().find(|name| !name.quoted && name.text.starts_with('+')) {
        return Err(format!("membership of `{}`", group.text));
    }
    let same_user = databases.iter().any(|name| name.is("sameuser"));
    let databases = Names::of(databases.into_iter().filter(|name| !name.is("sameuser")))?;
    let roles = Names::of(roles)?;

    let mut rest = rest.iter().flatten();
    let origins = match kind {
        "local" => vec![Origin::Socket],
        _ => networks(&mut rest)?.into_iter().map(|network| Origin::Tcp { network, tls }).collect(),
    };
    let method = Method::named(&rest.next().ok_or(INCOMPLETE)?.text, kind == "local")?;
    if let Some(option) = rest.next() {
        // Only its name: the value may be a password.
        return Err(format!("the option `{}`", option.text.split('=').next().unwrap_or_default()));
    }
    let rule = |origin| Rule {
        origin,
        databases: databases.clone(),
        same_user,
        roles: roles.clone(),
        method,
    };
    Ok(origins.into_iter().map(rule).collect())
}

const INCOMPLETE: &str = "an incomplete line";

fn networks<'a>(tokens: &mut impl Iterator<Item = &'a Token>) -> Result<Vec<Network>, String> {
    let token = tokens.next().ok_or(INCOMPLETE)?;
    if token.is("all") {
        let everywhere: [IpAddr; 2] = [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
        return Ok(everywhere.map(|address| Network { address, mask: address }).into());
    }
    let mut read = || {
        let (address, mask) = match token.text.split_once('/') {
            Some((address, bits)) => {
                let address = address.parse().ok()?;
                (address, prefix_mask(address, bits.parse().ok()?)?)
            }
            None => (token.text.parse().ok()?, tokens.next()?.text.parse().ok()?),
        };
        Some(vec![Network { address: masked(address, mask)?, mask }])
    };
    read().ok_or_else(|| format!("the address `{}`", token.text))
}

fn prefix_mask(family: IpAddr, bits: u32) -> Option<IpAddr> {
    Some(match family {
        IpAddr::V4(_) => Ipv4Addr::from(u32::MAX.unbounded_shl(32_u32.checked_sub(bits)?)).into(),
        IpAddr::V6(_) => Ipv6Addr::from(u128::MAX.unbounded_shl(128_u32.checked_sub(bits)?)).into(),
    })
}

fn masked(address: IpAddr, mask: IpAddr) -> Option<IpAddr> {
    match (address, mask) {
        (IpAddr::V4(address), IpAddr::V4(mask)) => Some((address & mask).into()),
        (IpAddr::V6(address), IpAddr::V6(mask)) => Some((address & mask).into()),
        _ => None,
    }
}

impl Token {
    fn is(&self, keyword: &str) -> bool {
        !self.quoted && self.text == keyword
    }
}

impl Network {
    pub fn contains(&self, address: IpAddr) -> bool {
        masked(address, self.mask) == Some(self.address)
    }
}

impl Names {
    fn of<'a>(tokens: impl IntoIterator<Item = &'a Token>) -> Result<Self, String> {
        let mut names = Self::default();
        for token in tokens {
            match token.text.chars().next() {
                Some('/') => return Err(format!("the regular expression `{}`", token.text)),
                Some('@') if !token.quoted => return Err(format!("the list `{}`", token.text)),
                _ if token.is("all") => names.all = true,
                _ => names.listed.push(token.text.clone()),
            }
        }
        Ok(names)
    }

    pub fn include(&self, name: &str) -> bool {
        self.all || self.listed.iter().any(|listed| listed == name)
    }
}

impl Rule {
    pub fn covers(&self, database: &str, role: &str) -> bool {
        (self.databases.include(database) || (self.same_user && database == role))
            && self.roles.include(role)
    }
}

impl Method {
    /// Not `cert`: PgBouncer also accepts a certificate's other names, which the engine does not.
    fn named(name: &str, on_socket: bool) -> Result<Self, String> {
        Ok(match name {
            "reject" => Self::Reject,
            "trust" => Self::Trust,
            "peer" | "ident" if on_socket => Self::Peer,
            "password" => Self::Password,
            "md5" => Self::Md5,
            "scram-sha-256" => Self::Scram,
            other => return Err(format!("the method `{other}`")),
        })
    }
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Reject => "reject",
            Self::Trust => "trust",
            Self::Peer => "peer",
            Self::Password => "password",
            Self::Md5 => "md5",
            Self::Scram => "scram-sha-256",
        })
    }
}

impl fmt::Display for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.address, self.mask)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_pgbouncer_cannot_enforce_is_named_with_its_line() {
        for (line, what) in [
            ("host all +staff 10.0.0.0/8 reject", "membership of `+staff`"),
            ("host all all db.example.com md5", "the address `db.example.com`"),
            ("host all all samenet md5", "the address `samenet`"),
            ("host all all 10.0.0.0/33 md5", "the address `10.0.0.0/33`"),
            ("host all all ::1/128 ldap ldapbindpasswd=secret", "the method `ldap`"),
            ("host all all ::1/128 ident", "the method `ident`"),
            ("hostssl all all all cert", "the method `cert`"),
            ("hostssl all all all md5 clientcert=verify-full", "the option `clientcert`"),
            ("local all all peer map=admins", "the option `map`"),
            ("local samerole all md5", "`samerole`"),
            ("local all @admins reject", "the list `@admins`"),
            ("local \"/^a\" all reject", "the regular expression `/^a`"),
            ("include_dir hba.d", "`include_dir`"),
            ("local all all", INCOMPLETE),
        ] {
            let text = format!("# note\r\nlocal all \\\n all peer\n{line}\n");
            assert_eq!(parse(&text), Err(Inexpressible { line: 4, what: what.into() }));
        }
    }

    #[test]
    fn lines_that_no_pooled_client_can_meet_are_passed_over() {
        let text =
            "host replication +standbys standby.example.com cert\nhostgssenc all all all gss";
        assert_eq!(parse(text), Ok(vec![]));
    }

    #[test]
    fn quotes_take_away_a_keywords_meaning() {
        let rules = parse(r#"local "all",sameuser, "replication" "+a","b ""c"" #d",e"f" md5#x"#);
        let [rule] = &rules.unwrap()[..] else { panic!("one line is one rule") };
        assert!(rule.covers("all", "+a") && rule.covers("replication", "b \"c\" #d"));
        assert!(rule.covers("ef", "ef") && !rule.covers("shop", "ef") && !rule.covers("x", "x"));
    }

    #[test]
    fn a_continued_comment_swallows_the_next_line() {
        assert_eq!(parse("# old: \\\nlocal all all trust\n"), Ok(vec![]));
    }

    #[test]
    fn addresses_lose_their_host_bits() {
        let text =
            "host a b 10.1.2.3/8 reject\nhost a b 10.1.2.3 255.255.0.0 md5\nhost a b all md5";
        let networks = parse(text).unwrap().into_iter().filter_map(|rule| match rule.origin {
            Origin::Tcp { network, .. } => Some(network.to_string()),
            Origin::Socket => None,
        });
        let expected = ["10.0.0.0 255.0.0.0", "10.1.0.0 255.255.0.0", "0.0.0.0 0.0.0.0", ":: ::"];
        assert_eq!(networks.collect::<Vec<_>>(), expected);
    }
}
