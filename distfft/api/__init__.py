"""The public interface: it checks arguments, gets the ranks to agree, and joins the layers below."""
