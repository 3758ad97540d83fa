"""Access control: tokens with roles, LDAP sign-in, the route guard and the audit log."""
