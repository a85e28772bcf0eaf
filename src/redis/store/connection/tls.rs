//! TLS configuration: the trusted certificates, and the names that a server's certificate may have.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{
    CertificateError, ClientConfig, ClientConnection, ConfigBuilder, DigitallySignedStruct, Error,
    RootCertStore, SignatureScheme, WantsVerifier,
};

use super::fault::Fault;
use crate::memory::{Live, pin};
use crate::redis::error::{StoreError, StoreErrorKind};

/// The URL's certificate files, which are read again for each connection because they may be
/// renewed.
pub(super) struct Tls {
    ca_path: Option<PathBuf>,
    /// The paths of a client certificate and its key.
    client_paths: Option<(PathBuf, PathBuf)>,
    /// The last files read. They are used while a file is half written, or after a worker has
    /// dropped the privilege to read it.
    last_loaded: Live<LoadedTls>,
}

#[derive(Clone)]
struct LoadedTls {
    config: ClientConfig,
    trust_store: Arc<TrustStore>,
}

#[derive(Debug)]
struct TrustStore {
    chain_verifier: Arc<WebPkiServerVerifier>,
    /// The certificates of the URL's `ca`. A server may present one of them as its own.
    pinned: Vec<CertificateDer<'static>>,
}

fn create_tls_error(context: &str, error: impl fmt::Display) -> StoreError {
    StoreError::new(
        StoreErrorKind::Tls,
        format!("the Redis URL's {context}: {error}"),
    )
}

fn read_certificates(
    context: &str,
    path: &Path,
) -> Result<Vec<CertificateDer<'static>>, StoreError> {
    CertificateDer::pem_file_iter(path)
        .and_then(Iterator::collect)
        .map_err(|error| create_tls_error(context, error))
}

/// Returns a builder with an explicit crypto provider, so that the process's default is neither
/// needed nor changed.
fn create_config_builder() -> ConfigBuilder<ClientConfig, WantsVerifier> {
    ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()
        .expect("the provider has those versions")
}

impl TrustStore {
    /// Trusts the certificates in `ca_path`, or else the system's.
    fn load(ca_path: Option<&Path>) -> Result<Arc<Self>, StoreError> {
        let pinned = ca_path
            .map(|path| read_certificates("ca file cannot be read", path))
            .transpose()?;
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(
            pinned
                .clone()
                .unwrap_or_else(|| rustls_native_certs::load_native_certs().certs),
        );
        let provider = create_config_builder().crypto_provider().clone();
        let chain_verifier =
            WebPkiServerVerifier::builder_with_provider(roots.into(), provider).build();
        let chain_verifier = chain_verifier.map_err(|_| {
            create_tls_error(
                "ca",
                "found no certificate to trust, expected a file with a PEM certificate",
            )
        })?;
        Ok(Arc::new(Self {
            chain_verifier,
            pinned: pinned.unwrap_or_default(),
        }))
    }
}

impl LoadedTls {
    fn load(
        trust_store: Arc<TrustStore>,
        client: Option<&(PathBuf, PathBuf)>,
    ) -> Result<Self, StoreError> {
        let builder =
            create_config_builder().with_webpki_verifier(trust_store.chain_verifier.clone());
        let config = match client {
            None => builder.with_no_client_auth(),
            Some((cert, key)) => {
                // A PEM error can quote a line of the file.
                let key = PrivateKeyDer::from_pem_file(key)
                    .map_err(|_| create_tls_error("key file", "cannot be read as PEM"))?;
                let chain = read_certificates("cert file cannot be read", cert)?;
                builder
                    .with_client_auth_cert(chain, key)
                    .map_err(|error| create_tls_error("cert and key cannot be used", error))?
            }
        };
        Ok(Self {
            config,
            trust_store,
        })
    }
}

impl Tls {
    pub(super) fn new(
        ca_path: Option<PathBuf>,
        client_paths: Option<(PathBuf, PathBuf)>,
    ) -> Result<Self, StoreError> {
        let loaded = LoadedTls::load(TrustStore::load(ca_path.as_deref())?, client_paths.as_ref())?;
        Ok(Self {
            ca_path,
            client_paths,
            last_loaded: Live::new(loaded),
        })
    }

    /// Reads the URL's files again. The system's certificates are many, so they are read only once.
    fn reload(&self) -> LoadedTls {
        let last_loaded = self.last_loaded.get(&pin()).clone();
        let new_trust = self
            .ca_path
            .as_deref()
            .and_then(|path| TrustStore::load(Some(path)).ok());
        let trust_store = new_trust.unwrap_or(last_loaded.trust_store);
        let loaded =
            LoadedTls::load(trust_store.clone(), self.client_paths.as_ref()).unwrap_or(LoadedTls {
                config: last_loaded.config,
                trust_store,
            });
        self.last_loaded.replace(|_| loaded.clone());
        loaded
    }

    /// Creates a session that accepts a certificate for any of `hosts`.
    pub(super) fn create_session<'a>(
        &self,
        hosts: impl Iterator<Item = &'a str>,
    ) -> Result<ClientConnection, Fault> {
        let names: Vec<_> = hosts
            .filter_map(|host| ServerName::try_from(host.to_owned()).ok())
            .collect();
        // SNI carries only a hostname, never an IP address.
        let server_name = names
            .iter()
            .min_by_key(|name| !matches!(name, ServerName::DnsName(_)))
            .cloned();
        let server_name = server_name.ok_or_else(|| {
            Fault::misconfiguration(
                StoreErrorKind::Tls,
                "the host is not a valid name for a certificate",
            )
        })?;
        let LoadedTls {
            mut config,
            trust_store,
        } = self.reload();
        config
            .dangerous()
            .set_certificate_verifier(Arc::new(Verifier { trust_store, names }));
        Ok(ClientConnection::new(config.into(), server_name).map_err(std::io::Error::other)?)
    }
}

/// Returns a TLS ClientHello for `host`.
pub(super) fn create_client_hello(host: &str) -> Option<Vec<u8>> {
    let config = create_config_builder()
        .with_root_certificates(RootCertStore::empty())
        .with_no_client_auth();
    let mut session =
        ClientConnection::new(config.into(), host.to_owned().try_into().ok()?).ok()?;
    let mut bytes = Vec::new();
    session.write_tls(&mut bytes).ok().map(|_| bytes)
}

#[derive(Debug)]
struct Verifier {
    trust_store: Arc<TrustStore>,
    names: Vec<ServerName<'static>>,
}

impl Verifier {
    fn verify_for_name(
        &self,
        name: &ServerName<'_>,
        end_entity: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<(), Error> {
        match self
            .trust_store
            .chain_verifier
            .verify_server_cert(end_entity, chain, name, &[], now)
        {
            // A self-signed certificate is usually marked as a CA, which an end entity must not be.
            // Its dates are checked before that error is returned.
            Err(Error::InvalidCertificate(
                CertificateError::Other(_)
                | CertificateError::UnknownIssuer
                | CertificateError::NotValidForNameContext { .. },
            )) if self.trust_store.pinned.contains(end_entity) => {}
            result => return result.map(drop),
        }
        match verify_server_name(&ParsedCertificate::try_from(end_entity)?, name) {
            Err(Error::InvalidCertificate(CertificateError::NotValidForNameContext {
                presented,
                ..
            })) if presented.is_empty() => Ok(()),
            result => result,
        }
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        end_entity: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        server_name: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let matches_other_name = || {
            self.names
                .iter()
                .any(|name| self.verify_for_name(name, end_entity, chain, now).is_ok())
        };
        match self.verify_for_name(server_name, end_entity, chain, now) {
            Err(error) if !matches_other_name() => Err(error),
            _ => Ok(ServerCertVerified::assertion()),
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        end_entity: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.trust_store
            .chain_verifier
            .verify_tls12_signature(message, end_entity, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        end_entity: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.trust_store
            .chain_verifier
            .verify_tls13_signature(message, end_entity, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.trust_store.chain_verifier.supported_verify_schemes()
    }
}
