//! An operating system error that says what was being done, and to what.

use std::fmt::Display;
use std::io;
use std::path::Path;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
#[error("{what}: {cause}")]
pub struct Error {
    pub what: String,
    pub cause: io::Error,
}

impl Error {
    /// For content or state that is wrong although no call failed.
    pub fn invalid(what: impl Display, why: impl Display) -> Self {
        let cause = io::Error::new(io::ErrorKind::InvalidData, why.to_string());
        Self { what: what.to_string(), cause }
    }

    pub fn kind(&self) -> io::ErrorKind {
        self.cause.kind()
    }
}

pub trait Context<T>: Sized {
    fn doing(self, what: impl Display) -> Result<T>;

    fn at(self, path: impl AsRef<Path>) -> Result<T> {
        self.doing(path.as_ref().display())
    }
}

impl<T, E: Into<io::Error>> Context<T> for std::result::Result<T, E> {
    fn doing(self, what: impl Display) -> Result<T> {
        self.map_err(|cause| Error { what: what.to_string(), cause: cause.into() })
    }
}
