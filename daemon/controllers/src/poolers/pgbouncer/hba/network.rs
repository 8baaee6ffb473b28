//! Ranges of client addresses.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use nix::sys::socket::SockaddrStorage;
use numasteer_linux::Context;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Network {
    /// Has no bit outside the mask: PgBouncer would match nothing with one.
    address: IpAddr,
    mask: IpAddr,
}

/// One of this host's addresses.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Interface {
    pub address: IpAddr,
    pub mask: Option<IpAddr>,
}

impl Network {
    pub fn everywhere() -> Vec<Self> {
        let families: [IpAddr; 2] = [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
        families.map(|address| Self { address, mask: address }).into()
    }

    pub fn with_mask(address: IpAddr, mask: IpAddr) -> Option<Self> {
        Some(Self { address: masked(address, mask)?, mask })
    }

    pub fn with_prefix(address: IpAddr, bits: u32) -> Option<Self> {
        Self::with_mask(address, prefix_mask(address, bits)?)
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        masked(address, self.mask) == Some(self.address)
    }
}

impl Interface {
    pub fn all() -> numasteer_postgres::Result<Vec<Self>> {
        let ip = |address: SockaddrStorage| {
            let v4 = address.as_sockaddr_in().map(|it| IpAddr::from(it.ip()));
            v4.or_else(|| Some(address.as_sockaddr_in6()?.ip().into()))
        };
        let listed = nix::ifaddrs::getifaddrs().doing("listing this host's addresses")?;
        let read = |it: nix::ifaddrs::InterfaceAddress| {
            Some(Self { address: ip(it.address?)?, mask: it.netmask.and_then(ip) })
        };
        Ok(listed.filter_map(read).collect())
    }

    pub fn host(&self) -> Option<Network> {
        Network::with_prefix(self.address, if self.address.is_ipv4() { 32 } else { 128 })
    }

    /// As the server does, it takes an empty mask for a full one.
    pub fn subnet(&self) -> Option<Network> {
        let mask = self.mask.filter(|mask| !mask.is_unspecified());
        mask.map_or(self.host(), |mask| Network::with_mask(self.address, mask))
    }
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

impl fmt::Display for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.address, self.mask)
    }
}
