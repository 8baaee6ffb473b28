//! The opt-in Prometheus endpoint: `GET /metrics`, and nothing else.

#[cfg(test)]
mod dashboard;
mod series;

use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use nix::sys::socket::{Shutdown, shutdown};
use numasteer_model::status::Status;

use self::series::Format;
use crate::clients::{self, ACCEPT_RETRY, BoundedThreads};

const MOST_SCRAPERS: usize = 16;
const MOST_REQUEST_BYTES: usize = 8 * 1024;
const MOST_HEADERS: usize = 100;

/// Gives `None` while the daemon starts or stops.
pub type Source = Arc<dyn Fn() -> Option<Status> + Send + Sync>;

pub struct Endpoint {
    source: Source,
    server: Option<Server>,
    trouble: Option<String>,
}

impl Endpoint {
    pub fn new(source: Source) -> Self {
        Self { source, server: None, trouble: None }
    }

    /// An address that cannot be had, as at boot before the network is up, is tried again at
    /// the next call.
    pub fn listen(&mut self, wanted: Option<SocketAddr>) {
        if self.server.as_ref().map(|server| server.address) != wanted {
            self.server = None;
        }
        let mut trouble = None;
        if let (Some(address), None) = (wanted, &self.server) {
            match Server::start(address, self.source.clone()) {
                Ok(server) => self.server = Some(server),
                Err(error) => trouble = Some(format!("no metrics at {address}: {error}")),
            }
        }
        if let Some(why) = trouble.as_ref().filter(|_| trouble != self.trouble) {
            log::warn!(event = "metrics_failed"; "{why}");
        }
        self.trouble = trouble;
    }

    pub fn trouble(&self) -> Option<String> {
        self.trouble.clone()
    }
}

/// Listens until it is dropped.
struct Server {
    address: SocketAddr,
    listener: Arc<TcpListener>,
    acceptor: Option<JoinHandle<()>>,
}

impl Server {
    fn start(address: SocketAddr, source: Source) -> io::Result<Self> {
        let listener = Arc::new(TcpListener::bind(address)?);
        let accepting = listener.clone();
        let work = move || accept_all(&accepting, &source);
        let acceptor = thread::Builder::new().name("metrics".into()).spawn(work)?;
        Ok(Self { address, listener, acceptor: Some(acceptor) })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // This fails the blocked `accept` with EINVAL.
        if shutdown(self.listener.as_raw_fd(), Shutdown::Both).is_ok() {
            let _ = self.acceptor.take().map(JoinHandle::join);
        }
    }
}

fn accept_all(listener: &TcpListener, source: &Source) {
    let threads = BoundedThreads::new("scrape", MOST_SCRAPERS);
    for accepted in listener.incoming() {
        match accepted {
            Ok(stream) => {
                let source = source.clone();
                threads.try_spawn(move || _ = answer(&stream, &source));
            }
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => return,
            Err(_) => thread::sleep(ACCEPT_RETRY),
        }
    }
}

/// Reads and writes within the limits of `clients`, which HTTP servers without an async runtime lack.
fn answer(stream: &TcpStream, source: &Source) -> io::Result<()> {
    let head = clients::read_message(stream, b"\r\n\r\n", MOST_REQUEST_BYTES)?;
    let mut headers = [httparse::EMPTY_HEADER; MOST_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    let is_valid = request.parse(&head).is_ok_and(|status| status.is_complete());
    let (method, path) = (request.method, request.path.and_then(|it| it.split('?').next()));
    let plain = |status, text: &str| (status, "text/plain", format!("{text}\n"));
    let (status, content_type, body) = match (method, path) {
        _ if !is_valid => plain("400 Bad Request", "this is not HTTP/1"),
        (Some("GET" | "HEAD"), Some("/metrics")) => {
            let format = format_asked_for(request.headers);
            match source().map(|it| series::render(it, format)) {
                Some(Ok(body)) => ("200 OK", format.content_type(), body),
                _ => plain("503 Service Unavailable", "try again"),
            }
        }
        (Some("GET" | "HEAD"), _) => plain("404 Not Found", "see /metrics"),
        _ => plain("405 Method Not Allowed", "use GET"),
    };
    let response = format!(
        "HTTP/1.1 {status}\r\nContent-Type: {content_type}\r\nContent-Length: {}\r\n\
         Allow: GET, HEAD\r\nConnection: close\r\n\r\n{}",
        body.len(),
        if method == Some("HEAD") { "" } else { &body }
    );
    clients::write_message(stream, response.as_bytes())
}

/// Prometheus asks for OpenMetrics. What does not ask, such as curl into promtool, may not read it.
fn format_asked_for(headers: &[httparse::Header]) -> Format {
    let accepted = headers.iter().filter(|header| header.name.eq_ignore_ascii_case("accept"));
    let mut accepted = accepted.map(|header| String::from_utf8_lossy(header.value).to_lowercase());
    match accepted.any(|types| types.contains("application/openmetrics-text")) {
        true => Format::OpenMetrics,
        false => Format::Text,
    }
}
