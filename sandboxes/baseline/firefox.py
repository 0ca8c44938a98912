"""Makes Firefox trust the trial's CA and make no request that a page did not ask for.

Both go by the machine's own settings, so they hold for any profile and any home folder.
"""

import functools
import json

from tightbox.sandboxes.spec import File

_FOLDER = "/etc/firefox"
_POLICIES = f"{_FOLDER}/policies/policies.json"

FIREFOX_VARIABLES = {
    # Playwright's build reads no policies unless it is told where they are.
    "PLAYWRIGHT_FIREFOX_POLICIES_JSON": _POLICIES,
    # Without this a release ignores the preference services.settings.server.
    "MOZ_REMOTE_SETTINGS_DEVTOOLS": "1",
}

_QUIET = {
    "CaptivePortal": False,
    "DisableAppUpdate": True,
    "DisableFirefoxAccounts": True,
    "DisableFirefoxStudies": True,
    "DisableRemoteSettingsAndAcceptSecurityConsequences": True,
    "DisableSystemAddonUpdate": True,
    "DisableTelemetry": True,
    "DNSOverHTTPS": {"Enabled": False},
    "ExtensionUpdate": False,
    "Homepage": {"StartPage": "none"},
    "NetworkPrediction": False,
    "NewTabPage": False,
    "OverrideFirstRunPage": "",
    "OverridePostUpdatePage": "",
    "SearchSuggestEnabled": False,
}
_OFF = """
    app.normandy.enabled browser.aboutwelcome.enabled browser.newtab.preload
    browser.newtabpage.activity-stream.feeds.system.topsites
    browser.newtabpage.activity-stream.feeds.system.topstories
    browser.newtabpage.activity-stream.showSponsored
    browser.newtabpage.activity-stream.showSponsoredTopSites
    browser.newtabpage.activity-stream.showWeather browser.region.update.enabled
    browser.safebrowsing.blockedURIs.enabled browser.safebrowsing.downloads.enabled
    browser.safebrowsing.malware.enabled browser.safebrowsing.phishing.enabled
    browser.topsites.contile.enabled dom.push.connection.enabled extensions.getAddons.cache.enabled
    media.gmp-manager.updateEnabled network.connectivity-service.enabled network.http.http3.enable
    network.dns.native_https_query
"""
_EMPTY = """
    browser.region.network.url browser.safebrowsing.provider.mozilla.updateURL
    media.gmp-manager.url
"""


def firefox_files(authority: str) -> list[File]:
    """`authority` is the CA's path inside."""
    policies = {"Certificates": {"Install": [authority]}, **_QUIET}
    return [
        File(_POLICIES, json.dumps({"policies": policies}), is_merged=True),
        File(f"{_FOLDER}/defaults/pref/quiet.js", _preferences()),
    ]


@functools.cache
def _preferences() -> str:
    values = {
        **dict.fromkeys(_OFF.split(), False),
        **dict.fromkeys(_EMPTY.split(), ""),
        "services.settings.server": "data:,#remote-settings-dummy/v1",
    }
    return "".join(f'pref("{name}", {json.dumps(value)});\n' for name, value in values.items())
