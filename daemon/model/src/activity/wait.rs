//! A wait event.

use std::borrow::Cow;
use std::fmt;

use crate::analysis::wait_class::WaitClass;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Wait {
    pub kind: WaitKind,
    /// As this version of the server spells it.
    pub event: Cow<'static, str>,
}

/// `wait_event_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum WaitKind {
    LwLock,
    Lock,
    BufferPin,
    /// A helper waits for work.
    Activity,
    Client,
    Extension,
    Ipc,
    Timeout,
    Io,
    /// A type that a later version has added.
    Unknown,
}

impl Wait {
    /// From `wait_event_type` and `wait_event`.
    pub fn named(kind: &str, event: impl Into<Cow<'static, str>>) -> Self {
        use WaitKind::*;
        let event = event.into();
        let known = [LwLock, Lock, BufferPin, Activity, Client, Extension, Ipc, Timeout, Io];
        let kind = match kind {
            // PostgreSQL 19 has a buffer's pin and its content lock under this type.
            "Buffer" if event == "BufferCleanup" => BufferPin,
            "Buffer" => return Self { kind: LwLock, event: "BufferContent".into() },
            _ => known.into_iter().find(|it| it.name() == kind).unwrap_or(Unknown),
        };
        Self { kind, event }
    }

    /// Letter case is ignored, since PostgreSQL 17 changed it: `WALSync` became `WalSync`.
    pub fn is(&self, event: &str) -> bool {
        self.event.eq_ignore_ascii_case(event)
    }

    pub fn class(&self) -> WaitClass {
        WaitClass::of(self.kind.name(), &self.event)
    }
}

impl WaitKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::LwLock => "LWLock",
            Self::Lock => "Lock",
            Self::BufferPin => "BufferPin",
            Self::Activity => "Activity",
            Self::Client => "Client",
            Self::Extension => "Extension",
            Self::Ipc => "IPC",
            Self::Timeout => "Timeout",
            Self::Io => "IO",
            Self::Unknown => "Unknown",
        }
    }
}

/// Such as `Lock:transactionid`.
impl fmt::Display for Wait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.kind.name(), self.event)
    }
}
