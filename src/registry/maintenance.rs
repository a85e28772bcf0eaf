//! The command's operations on a whole host file or a whole limit.

use std::io::ErrorKind;

use super::config::RulesFile;
use super::state::backend::Backend;
use crate::clock::Clock;
use crate::rule::quote;
use crate::store::host::{HostResize, HostSettings, HostStatus};
use crate::{ManualClock, Registry, RegistryError, RegistryErrorKind};

/// Returns the `[host]` section of `file`, for a tool that does not create the host file.
fn get_host_settings(file: &RulesFile) -> Result<HostSettings, RegistryError> {
    let Some(settings) = file.host.clone() else {
        let message = "the rules have no [host] section";
        return Err(RegistryError::new(
            RegistryErrorKind::InvalidArgument,
            message,
        ));
    };
    settings.for_inspection()
}

impl HostSettings {
    /// Returns these settings for a tool, which neither creates the file nor changes who may open it.
    pub(super) fn for_inspection(self) -> Result<Self, RegistryError> {
        if let Err(error) = self.path.metadata() {
            let hint = match error.kind() {
                ErrorKind::NotFound => "; the service creates the file when it starts",
                _ => "",
            };
            let message = format!("cannot open host.path {:?}: {error}{hint}", self.path);
            return Err(RegistryError::new(RegistryErrorKind::System, message));
        }
        Ok(Self {
            is_inspection: true,
            access: Default::default(),
            ..self
        })
    }
}

fn to_system_error(error: std::io::Error) -> RegistryError {
    RegistryError::new(RegistryErrorKind::System, error.to_string())
}

impl Registry {
    /// For the command: gives the host file of `rules` their `max_keys`. Tests pass the `clock` that
    /// the file was created with.
    #[doc(hidden)]
    pub fn resize_host_file(
        rules: &[u8],
        clock: Option<&ManualClock>,
    ) -> Result<HostResize, RegistryError> {
        let file = RulesFile::parse(rules)?;
        let limits = file.limits.iter();
        let local_plans: Vec<_> = limits
            .filter(|(_, settings)| !settings.is_shared)
            .map(|(name, settings)| (name.as_str(), settings.list_plans()))
            .collect();
        get_host_settings(&file)?
            .resize(&local_plans, &clock.map_or_else(Clock::real, Clock::manual))
            .map_err(to_system_error)
    }

    /// For the command: returns the `max_keys` of `rules`, and how full their host file is.
    #[doc(hidden)]
    pub fn read_host_status(rules: &[u8]) -> Result<(usize, HostStatus), RegistryError> {
        let settings = get_host_settings(&RulesFile::parse(rules)?)?;
        let opened = settings.open(&Clock::real()).map_err(to_system_error)?;
        Ok((settings.max_keys, opened.file.read_status()))
    }

    /// For the command: resets every key of the limit `name`, in Redis or in the host file. Returns the
    /// number of keys, which only Redis can tell.
    #[doc(hidden)]
    pub fn reset_all_keys(&self, name: &str) -> Result<Option<u64>, RegistryError> {
        let policy = self.find_limit(name)?.entry.get_policy();
        match (&policy.backend, &self.0.host) {
            (Backend::Host(_), Some(host)) => {
                host.get_file().reset_limit(name).map_err(|_| {
                    let message = "the host file has no space to record the reset; set a higher max_keys, and run `limitry resize`";
                    RegistryError::new(RegistryErrorKind::HostCapacity, message)
                })?;
                Ok(None)
            }
            #[cfg(feature = "redis")]
            (Backend::Redis(limit), _) => match limit.reset_all_keys() {
                Ok(key_count) => Ok(Some(key_count)),
                Err(message) => Err(RegistryError::new(RegistryErrorKind::Redis, message)),
            },
            _ => Err(RegistryError::new(
                RegistryErrorKind::InvalidArgument,
                format!("the limit {} is local to each process", quote(name)),
            )),
        }
    }
}
