"""What each kind of device can do, and how to make it do so."""
