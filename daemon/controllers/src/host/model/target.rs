//! What a policy's key sets, however the policy spelt it.

use std::fmt;

use super::catalog::{self, Kind, Place, SETTINGS, Setting};
use super::{Wanted, sysctls};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Target {
    /// A path under /proc/sys.
    Sysctl(String),
    /// A path under /sys, in which `*` matches within one part.
    Sysfs(String),
    /// A file in the queue directory of each chosen disk.
    Disk(&'static str),
    /// The affinity of every interrupt that can be moved.
    Irqs,
}

impl Target {
    pub fn sysctl(name: &str) -> Result<Self, String> {
        match Self::sysctl_pattern(name) {
            Self::Sysctl(path) if is_confined(&path) && !path.contains('*') => {
                Ok(Self::Sysctl(path))
            }
            _ => Err(format!("`{name}` is not the name of a sysctl")),
        }
    }

    /// Unchecked, and only for comparing. As for sysctl(8): if the first separator is a dot,
    /// dots and slashes swap roles.
    pub fn sysctl_pattern(name: &str) -> Self {
        let name = name.trim();
        let name = name.strip_prefix("/proc/sys/").unwrap_or(name);
        let dotted = name.chars().find(|c| matches!(c, '.' | '/')) == Some('.');
        Self::Sysctl(if dotted { swap_separators(name) } else { name.into() })
    }

    pub fn sysfs(path: &str) -> Result<Self, String> {
        let inside = path.strip_prefix("/sys/").unwrap_or(path);
        if !is_confined(inside) {
            return Err(format!("`{path}` is not a plain path under /sys"));
        }
        Ok(Self::Sysfs(inside.into()))
    }

    pub fn known_sysctls() -> impl Iterator<Item = Self> {
        let named = SETTINGS.iter().map(Setting::target);
        let named = named.filter(|target| matches!(target, Self::Sysctl(_)));
        named.chain(sysctls::listed().map(|path| Self::Sysctl(path.into())))
    }

    /// Its row in the catalogue.
    pub fn setting(&self) -> Option<&'static Setting> {
        SETTINGS.iter().find(|setting| setting.sets(self))
    }

    /// Whether some kernels have it, so that its absence is no typo.
    pub fn is_known(&self) -> bool {
        self.setting().is_some() || matches!(self, Self::Sysctl(path) if sysctls::is_known(path))
    }

    pub fn kind(&self) -> Kind {
        match (self.setting(), self) {
            (Some(setting), _) => setting.kind,
            (None, Self::Sysctl(path)) => sysctls::kind(path),
            (None, Self::Sysfs(path)) if path.ends_with("_kb") => catalog::KILOBYTES,
            (None, _) => Kind::Any,
        }
    }

    pub fn why(&self) -> &'static str {
        self.setting().map_or("The policy sets it.", |setting| setting.why)
    }

    /// The setting that the kernel zeroes when this one is written.
    pub fn twin(&self) -> Option<Self> {
        let Self::Sysctl(path) = self else { return None };
        sysctls::twin(path).map(|twin| Self::Sysctl(twin.into()))
    }

    /// Why no policy may ask for this, if so.
    pub fn objection(&self, wanted: &Wanted) -> Option<String> {
        let (Self::Sysctl(path) | Self::Sysfs(path)) = self else { return None };
        let file = path.rsplit('/').next().unwrap_or(path);
        if matches!(file, "nr_hugepages" | "nr_hugepages_mempolicy") {
            Some(format!("{self} would skip the memory checks; use `host.hugepages`"))
        } else if sysctls::cannot_be_undone(path) {
            Some(format!("{self} is an action or a one-way switch, which rollback could not undo"))
        } else if path.starts_with("vm/dirty") && path.ends_with("bytes") && wanted.is_zero() {
            self.twin().map(|twin| format!("the kernel refuses 0 for {self}; set {twin} instead"))
        } else {
            None
        }
    }
}

/// A sysctl goes by its sysctl(8) name, and anything else by its policy key or its path.
impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self, self.setting()) {
            (Self::Sysctl(path), _) => f.write_str(&swap_separators(path)),
            (_, Some(setting)) => f.write_str(setting.key),
            (Self::Sysfs(path), None) => write!(f, "/sys/{path}"),
            (other, None) => write!(f, "{other:?}"),
        }
    }
}

fn swap_separators(name: &str) -> String {
    let swap = |c| match c {
        '.' => '/',
        '/' => '.',
        other => other,
    };
    name.chars().map(swap).collect()
}

fn is_confined(path: &str) -> bool {
    path.len() < 1024
        && !path.contains(char::is_control)
        && path.split('/').all(|part| !matches!(part, "" | "." | ".."))
}

impl Setting {
    pub fn target(&self) -> Target {
        match self.place {
            Place::Sysctl(path) => Target::Sysctl(path.into()),
            Place::Sysfs(path) => Target::Sysfs(path.into()),
            Place::Disk(file) => Target::Disk(file),
            Place::Irqs => Target::Irqs,
        }
    }

    pub(super) fn sets(&self, target: &Target) -> bool {
        match (&self.place, target) {
            (Place::Sysctl(ours), Target::Sysctl(path))
            | (Place::Sysfs(ours), Target::Sysfs(path)) => ours == path,
            (Place::Disk(ours), Target::Disk(file)) => ours == file,
            (Place::Irqs, Target::Irqs) => true,
            _ => false,
        }
    }
}
